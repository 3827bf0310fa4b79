#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: the grid has one index, an int64 that numbers the tasks. The old indices are lets.
void flatten_grid(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
