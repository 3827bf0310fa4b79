// On NVIDIA an IEEE division takes a dozen instructions, a branch and a call. Where a row is
// divided by one value, as at the end of a softmax, its reciprocal can be computed once. The
// prelude's `divide_f32` multiplies by that reciprocal, which the vendor's compiler then hoists:
//
//     x[i, j] = x[i, j] / sum[i]  =>  x[i, j] = $divide_f32(x[i, j], sum[i])
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: a divisor is so shared if it is in registers, and the same along a long last index of a
/// loop. A quotient is still correctly rounded, unless it or its dividend is below 2^-100.
void share_divisors(Kernel& kernel, Context& context);

}  // namespace tlt
