// A hand-written producer spells out which thread loads which element. If together its threads fill
// a box of a shared tile, and each element's value follows from its place, that choice cannot show:
//
//     for r in 0 .. 4 {
//       let row = index[r * 16 + t // 8]
//       for e in 0 .. 8 { tile[r * 16 + t // 8, t % 8 * 8 + e] = x[row, t % 8 * 8 + e] }
//     }
//
//     =>  parallel i < 64, j < 64 { tile[i, j] = x[index[i], j] }
//
// That is a copy or a gather, which the compiler's own producer can run ahead.
#pragma once

#include "passes/context.h"
#include "passes/meaning/roles.h"

namespace tlt {

/// Requires: the kernel's body has the marks of `roles`, and `separate_locals` has run.
/// Ensures: a run of single threads' statements is replaced if it only stores stable values to such
/// boxes, and each is a copy, a gather, one of those that skips rows, or an element a thread at
/// most.
void lift_loads(Kernel& kernel, const Roles& roles, Context& context);

}  // namespace tlt
