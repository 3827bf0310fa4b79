// Barriers are derived between statements that touch one tensor. A statement can also meet itself,
// in a later step of a loop, where another thread may hold the same element:
//
//     for step in 0 .. 4 {                       for step in 0 .. 4 {
//       copy f -> y[step * 8 +: 64]       =>       barrier
//     }                                            copy f -> y[step * 8 +: 64]
//                                                }
//
// Most stores move on by their whole extent, or stay in place, and get no barrier.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `spread_threads`.
/// Ensures: where two steps of a loop store to one element of a tensor, the later one's value
/// stays.
void order_steps(Kernel& kernel, Context& context);

}  // namespace tlt
