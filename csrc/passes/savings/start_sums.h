// A gemm that starts its own sum need not wait for its accumulator to be written:
//
//     parallel { s[i, j] = select(seen, 0, -inf) }       gemm q, k -> s clear
//     gemm q, k -> s                                =>   parallel { s[i, j] = select(seen, s[i, j],
//                                                                               s[i, j] + -inf) }
//
// That is how TileLang's users write a mask. After the gemm, `guard_masks` can skip it.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: a gemm clears its accumulator if the last statement to touch that sets all of it to
/// zero, or by a condition to zero and an infinity.
void start_sums(Kernel& kernel, Context& context);

}  // namespace tlt
