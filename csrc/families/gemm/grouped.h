// From the forms of a grouped product to calls of kernels/grouped.py. `offs` cuts the
// dimension T into G runs.
//
//   a (T, K)      b (G, K, N)    out (T, N)       grouped_gemm
//   a (G, M, K)   b (K, T)       out (M, T)       the same, of the transposes
//   a (M, T)      b (T, N)       out (G, M, N)    grouped_sums
#pragma once

#include "families/gemm/runs.h"
#include "kernels/grouped.h"

namespace tlt::jit {

/// `out` is contiguous and not empty.
void launch_grouped_gemm(const TensorArgument& a, const TensorArgument& b,
                         const TensorArgument& offs, const TensorArgument& out, Executor& executor);

/// A matrix that is read in runs of rows. If it lies by columns, a GPU would load it one element at
/// a time, in each tile that needs it, so it is first copied to rows.
Operand loaded_by_rows(const TensorArgument& matrix, Executor& executor);

/// These choose the tiles of a call that has its tensors and functions.
void launch_rows(kernels::grouped::GroupedGemm call, Executor& executor);
void launch_sums(kernels::grouped::GroupedSums call, Executor& executor);

}  // namespace tlt::jit
