// The matrix instructions that work on one warp's registers: MFMA, WMMA and mma.sync. Their
// fragments come from the vendors' manuals and share nothing with the compiler's layouts, which
// they test.
#pragma once

#include <span>

#include "simulator/scheduler.h"

namespace tlt::simulator {

/// c += a b, where each lane has brought its MatrixOperands.
void multiply_fragments(std::span<const Thread> lanes);

/// The right-hand operand of `multiply_add`, whose element (k, n) is data[k * k_step + n * n_step].
struct RightOperand {
  const float* data;
  int k_step;
  int n_step;
};

/// c += a b, where c is m x n and a is m x k, both column by column. 16 divides m, and 2 divides n.
void multiply_add(float* c, const float* a, RightOperand b, int m, int n, int k);

}  // namespace tlt::simulator
