#pragma once

#include "passes/context.h"

namespace tlt {

/// Where matrix instructions take registers, a shared tile that is loaded once and then only
/// multiplied from the left, in a loop, is better held there: attention's queries. That frees its
/// shared memory and saves reading it in every step.
/// Ensures: each such tile that is small enough is a fragment.
void hold_operands(Kernel& kernel, Context& context);

}  // namespace tlt
