// Orders loop-carried output dependences. `insert_barriers` separates different statements, but one
// store can also overwrite its own element of an earlier step, from another thread:
//
//     for step in 0 .. 4 {           =>  for step in 0 .. 4 {
//       copy f -> y[step * 8 +: 64]        barrier
//     }                                    copy f -> y[step * 8 +: 64]
//                                        }
//
// Most stores advance by their whole extent, or stay in place, and get no barrier.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `spread_threads`. Ensures: of two steps' stores to one element, the later stays.
void order_steps(Kernel& kernel, Context& context);

}  // namespace tlt
