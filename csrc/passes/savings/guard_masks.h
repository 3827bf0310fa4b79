// A mask costs something only in the steps where it hides something:
//
//     parallel i < 128, j < 64 {                  if keys <= first + 63 {
//       if keys <= first + j { s[i, j] = -inf }  =>   parallel ...
//     }                                           }
//
// The branch is the same in every thread. Unlike a split of the enclosing loop, it leaves one copy
// of that loop's body, and it serves windows, whose masked steps lie at both ends.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: a parallel loop that changes nothing unless a comparison of its indices holds is
/// skipped where that comparison holds nowhere. `x = select(c, x, y)` counts as such a loop.
void guard_masks(Kernel& kernel, Context& context);

}  // namespace tlt
