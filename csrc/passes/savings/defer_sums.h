// Moves the cross-thread part of a running sum out of its loop:
//
//     for step in 0 .. n {                =>  for step in 0 .. n {
//       reduce sum x -> total accumulate        reduce sum x -> total accumulate within
//     }                                       }
//                                             reduce sum x -> total across
//
// Until then each thread holds a partial sum, its "share". That is sound if the shares start at
// zero, and the loop only scales them or adds them to one another.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `convert_layouts`.
void defer_sums(Kernel& kernel, Context& context);

}  // namespace tlt
