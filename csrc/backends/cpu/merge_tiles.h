// A GPU program copies a result to the tile that the next gemm reads, to convert it or to change
// its layout. Where the types agree, the CPU has no use for that copy.
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: a tile that is only ever a copy of another of its type, and is read only while that one
/// stays unchanged, is replaced by it.
void merge_tiles(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
