// Flattens indices, and checks those of tensors:
//
//     t[i, j] = x[i, j]  =>  t[i * 64 + j] = select(i < rows, x[i * stride + j], 0.0)
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: only lets, stores, branches, serial loops, calls and barriers remain.
/// Ensures: the thread level. Barriers are gone, since one thread runs the block. Fragments, and
/// locals too large for the stack, are shared tiles, each with an offset in the workspace.
void lower_accesses(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
