// A row's maximum exceeds a limit only if some thread's part of the row does. So where it matters
// only above a limit, as in attention, threads test their own parts and seldom need to shuffle:
//
//     reduce max s -> top                          =>  reduce max s -> top within
//     parallel i { if limit[i] < top[i] { ... } }      if any lane has limit[i] < top[i] {
//                                                        reduce max s -> top across
//                                                        parallel i { ... }
//                                                      }
//
// Hopper has a three-way integer maximum, so there the test compares the floats' bits. That orders
// only floats that are not negative: a negative limit takes the slow path in every step.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `convert_layouts`.
/// Ensures: a maximum within warps is so guarded if only the parallel loops just after it read it,
/// each wholly under the same comparison, and they write only registers. No value changes.
void guard_maxima(Kernel& kernel, Context& context);

}  // namespace tlt
