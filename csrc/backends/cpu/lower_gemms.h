#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles.
/// Ensures: each gemm is loops around calls of the micro-kernel, on blocks of c that fit the
/// registers. The outer loop keeps one strip of the vector operand in the first-level cache.
void lower_gemms(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
