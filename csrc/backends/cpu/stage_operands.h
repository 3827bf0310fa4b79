// Copies the operands that the micro-kernel cannot take as they are:
//
//     gemm a[0 +: 64, 0 +: 32], b -> c  =>  copy a[0 +: 64, 0 +: 32] -> a_copy
//                                           gemm a_copy, b -> c
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: the operands of a gemm are whole two-dimensional tiles, and c is neither a nor b.
/// c is a float32 or an int32, and a and b have that type once they are widened.
void stage_operands(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
