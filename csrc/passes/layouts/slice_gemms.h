#pragma once

#include "passes/context.h"

namespace tlt {

/// A warp's matrix instruction takes registers. Loading a whole operand would take too many, so a
/// gemm is cut along k, and each slice loads just its own part.
/// Requires: `convert_layouts`. Ensures: a gemm is asynchronous, or has only fragments.
void slice_gemms(Kernel& kernel, Context& context);

}  // namespace tlt
