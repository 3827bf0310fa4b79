// Calls of kernels/gemm_4bit.py, and its tiles.
#pragma once

#include "jit/executor.h"

namespace tlt::jit {

/// Each tensor but `offs` is a batch of matrices, or has rank 0 if it is absent. x and `out` have
/// one matrix, and the others one for each run of rows.
struct FourBitOperands {
  TensorArgument x;
  TensorArgument codes;
  TensorArgument scales;
  TensorArgument zeros;
  TensorArgument bias;
  TensorArgument offs;
  TensorArgument out;
};

/// The least power of two, and at least 32, of which `groups` cover k. It is 0 if fewer would too.
int64_t group_size_of(int64_t k, int64_t groups);

void launch_gemm_4bit(const FourBitOperands& operands, Executor& executor);

}  // namespace tlt::jit
