// A load inside a parallel loop moves one element, behind a branch of its own. Where those elements
// form a box, a copy moves them in vectors:
//
//     parallel i < 256, j < 256 {                   copy bias[row +: 256, 0 +: 256] -> bias_staged
//       x[i, j] = x[i, j] + bias[row + i, j]   =>   parallel i < 256, j < 256 {
//     }                                               x[i, j] = x[i, j] + bias_staged[i, j]
//                                                   }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `regularize`.
/// Ensures: a parallel loop that is one store into a fragment loads no such box from a tensor.
void stage_loads(Kernel& kernel, Context& context);

}  // namespace tlt
