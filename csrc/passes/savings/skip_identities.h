#pragma once

#include "passes/context.h"

namespace tlt {

/// In a loop, `x[i, j] *= factor[i]` costs a multiplication for each of a thread's many elements,
/// while testing its few factors is nearly free. Attention's factors are mostly exactly 1.
/// Requires: `convert_layouts`.
/// Ensures: a warp skips such a statement when all of its factors are 1, and likewise
/// `x[i, j] -= shift[i]` when all of its shifts are 0. Where a factor comes from
/// `a * c - b * c`, that becomes `(a - b) * c`: a fused multiply-add would leave one product's
/// rounding behind, and equal `a` and `b` would not give 0. No other value changes.
void skip_identities(Kernel& kernel, Context& context);

}  // namespace tlt
