#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles.
/// Ensures: no copy remains. Each is clipped to its tensors, with zeros for what lies outside, and
/// calls the fastest routine that its strides allow. An atomic one is a parallel loop.
void lower_copies(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
