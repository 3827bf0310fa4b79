// From the forms of a grouped product to calls of kernels/grouped.py. `offs` cuts the
// dimension T into G runs.
//
//   a (T, K)      b (G, K, N)    out (T, N)       grouped_gemm
//   a (G, M, K)   b (K, T)       out (M, T)       the same, of the transposes
//   a (M, T)      b (T, N)       out (G, M, N)    grouped_sums
#pragma once

#include "families/gemm/runs.h"
#include "jit/executor.h"

namespace tlt::jit {

/// `out` is contiguous and not empty.
void launch_grouped_gemm(const TensorArgument& a, const TensorArgument& b,
                         const TensorArgument& offs, const TensorArgument& out, Executor& executor);

}  // namespace tlt::jit
