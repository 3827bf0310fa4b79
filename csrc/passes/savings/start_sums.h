// TileLang's users write a mask as a gemm's initial accumulator. Applied after the gemm, it does
// not delay it, and `guard_masks` can skip it:
//
//     parallel i, j {                      =>  gemm q, k -> s clear
//       s[i, j] = select(seen, 0.0, -inf)      parallel i, j {
//     }                                          s[i, j] = select(seen, s[i, j], s[i, j] + -inf)
//     gemm q, k -> s                           }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: a gemm clears its accumulator if the last statement to touch that sets all of it to
/// zero, or by a condition to zero and an infinity.
void start_sums(Kernel& kernel, Context& context);

}  // namespace tlt
