// Turns each gemm into loops around a micro-kernel, here of 6 rows by 2 vectors:
//
//     gemm a, b -> c  =>  for strip in 0 .. 8 {
//                           for group in 0 .. 16 { call $multiply_block<6, 2, 128, 0>(..) }
//                         }
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles.
/// Ensures: an operand that is too little reused to repay its packing is read straight from its
/// tensor, where all of it is in range. Long sums are taken in blocks: see sum_in_blocks.h.
void lower_gemms(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
