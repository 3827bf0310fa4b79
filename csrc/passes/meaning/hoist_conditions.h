#pragma once

#include "passes/context.h"

namespace tlt {

/// A loop's condition is read again after each iteration, which no other expression is. Written
/// out as a statement before the loop and one at its end, it gets its barriers like any other.
/// Ensures: each loop's condition is a load of a local flag, and such a loop is not pipelined.
void hoist_conditions(Kernel& kernel, Context& context);

}  // namespace tlt
