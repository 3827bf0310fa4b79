// Copy propagation. On a GPU a copy between tiles changes a layout, which the CPU does not need:
//
//     copy scores -> weights    =>  gemm scores, v -> total
//     gemm weights, v -> total
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: a tile that is only ever a copy of another of its type, and is read only while that one
/// stays unchanged, is replaced by it.
void merge_tiles(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
