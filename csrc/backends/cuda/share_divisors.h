// NVIDIA's division is a dozen instructions, a branch and a call, none of which the quotients of
// one divisor share. Attention as users write it ends with 64 of them in each thread:
//
//     parallel i, j { total[i, j] = total[i, j] / row_sum[i] }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: where a divisor is in registers and the same along a loop's last index, the quotients
/// come from its reciprocal. They are still rounded correctly, unless they or their dividends are
/// below 2^-100: then the last bit may differ.
void share_divisors(Kernel& kernel, Context& context);

}  // namespace tlt
