// Attention's rescaling factors are mostly exactly 1. A thread has few factors and many elements,
// so a test is far cheaper than the multiplications:
//
//     parallel i, j { x[i, j] = x[i, j] * f[i] }  =>  if any lane has f[i] != 1.0 {
//                                                       parallel i, j { ... }
//                                                     }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `convert_layouts`.
/// Ensures: in a loop, a warp skips such a statement, and likewise one that subtracts zeros. Where
/// a factor comes from `a * c - b * c`, that becomes `(a - b) * c`: with a fused multiply-add,
/// equal `a` and `b` would not give 0. No other value changes.
void skip_identities(Kernel& kernel, Context& context);

}  // namespace tlt
