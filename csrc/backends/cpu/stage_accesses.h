// A bounds check on every element would keep a loop from vectorising. A copy checks only once:
//
//     parallel i < 64 { c[i] = bias[n + i] }  =>  copy bias[n +: 64] -> bias_tile
//                                                 parallel i < 64 { c[i] = bias_tile[i] }
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: where a parallel loop reads or overwrites a box of a global tensor, it does so in a
/// tile. Gathers, scatters, conditional stores and atomic adds stay as they are.
void stage_accesses(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
