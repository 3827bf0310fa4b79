#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles.
/// Ensures: each gemm is loops around calls of a micro-kernel. An operand that is too little reused
/// to repay its packing is read straight from its tensor, in the steps where all of it is in range.
/// A long sum of gemms is taken in blocks: see sum_in_blocks.h.
void lower_gemms(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
