// A bounds check on every element would keep a loop from vectorising. A copy checks its bounds
// once:
//
//     parallel i < 64, j < 64 {                copy bias[row +: 64, 0 +: 64] -> bias_tile
//       c[i, j] = bias[row + i, j]       =>    parallel i < 64, j < 64 {
//     }                                          c[i, j] = bias_tile[i, j]
//                                              }
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: where a parallel loop reads or overwrites a box of a global tensor, it does so in a
/// tile. Gathers, scatters, conditional stores and atomic adds stay as they are.
void stage_accesses(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
