// Skips a mask in the steps where it hides nothing:
//
//     parallel j < 64 {                       =>  if keys <= first + 63 {
//       if keys <= first + j { s[j] = -inf }        parallel j < 64 { ... }
//     }                                           }
//
// The branch is uniform. Unlike peeling the enclosing loop, it keeps one copy of that loop's body,
// and it serves windows, whose masked steps lie at both ends.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: a parallel loop that changes nothing unless a comparison of its indices holds is
/// skipped where that comparison holds nowhere. `x = select(c, x, y)` counts as such a loop.
void guard_masks(Kernel& kernel, Context& context);

}  // namespace tlt
