// mma.sync and MFMA take their operands in registers. A whole shared operand would need too many,
// so the gemm is cut along k, and each slice loads its own part:
//
//     gemm a, b -> c clear  =>  copy b[0 +: 16, 0 +: 64] -> b_slice
//                               gemm a[0 +: 64, 0 +: 16], b_slice -> c clear
//                               copy b[16 +: 16, 0 +: 64] -> b_slice
//                               gemm a[0 +: 64, 16 +: 16], b_slice -> c
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `convert_layouts`. Ensures: a gemm is asynchronous, or has only fragments.
void slice_gemms(Kernel& kernel, Context& context);

}  // namespace tlt
