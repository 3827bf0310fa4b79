// A row's maximum exceeds a limit only if one thread's part of the row does. So where a maximum
// matters only above a limit, threads test their own parts, and shuffle only when one passes:
//
//     reduce max scores -> top                  reduce max scores -> top within
//     parallel i { if limit[i] < top[i]   =>    if any thread has limit[i] < top[i] {
//       { ... } }                                 reduce max scores -> top across
//                                                 parallel i { if limit[i] < top[i] { ... } }
//                                               }
//
// Attention's maxima seldom pass their limits, and the shuffles stood between its two gemms. On
// Hopper the test compares the floats' bits as integers, three at a time, which saves 10% of
// attention's time at head size 64. A row whose limit is negative then takes the rare path in every
// step.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `convert_layouts`.
/// Ensures: a maximum within warps is so guarded if only the parallel loops just after it read it,
/// each wholly under the same comparison, and they write only registers. No value changes.
void guard_maxima(Kernel& kernel, Context& context);

}  // namespace tlt
