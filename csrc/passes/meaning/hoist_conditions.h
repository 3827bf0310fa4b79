// Makes a loop's condition an ordinary statement, so that its loads get barriers like any others:
//
//     for i in 0 .. n while x[0] < 9 {  =>  goes_on[0] = x[0] < 9
//       ...                                 for i in 0 .. n while goes_on[0] {
//     }                                       ...
//                                             goes_on[0] = x[0] < 9
//                                           }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: each loop's condition is a load of a local flag, and such a loop is not pipelined.
void hoist_conditions(Kernel& kernel, Context& context);

}  // namespace tlt
