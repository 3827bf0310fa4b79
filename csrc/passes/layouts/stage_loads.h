// A load inside a parallel loop moves one element, behind its own bounds check. Where the elements
// form a box, a copy moves them in vectors:
//
//     parallel i < 64 { x[i] = bias[n + i] }  =>  copy bias[n +: 64] -> bias_staged
//                                                 parallel i < 64 { x[i] = bias_staged[i] }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `regularize`. Acts on loops that are a single store into a fragment.
void stage_loads(Kernel& kernel, Context& context);

}  // namespace tlt
