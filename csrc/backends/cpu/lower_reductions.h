#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles.
/// Ensures: no reduce remains. One along the contiguous dimension calls a routine for each row; any
/// other combines whole rows in a parallel loop.
void lower_reductions(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
