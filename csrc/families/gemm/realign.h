// A GPU loads an operand whose rows are not aligned one element at a time, in each tile that needs
// it, and at a sixth of the usual rate of products. An operand that many tiles need is therefore
// first copied to aligned rows.
#pragma once

#include <functional>

#include "families/gemm/calls.h"

namespace tlt::jit {

/// The most that one operand's copy takes. A larger `a` goes through it in runs of rows.
inline constexpr int64_t kMostRealignedBytes = int64_t{1} << 30;

/// A workspace with the values of a matrix, or of a batch of them, in aligned rows.
TensorArgument copy_to_rows(const TensorArgument& matrices, Executor& executor);

/// A workspace with a batch of E4M3 matrices in FNUZ, at half their values. It lies as they do.
TensorArgument relabelled(const TensorArgument& matrices, Executor& executor);

/// Calls `launch` with the same product, or with parts that make it up.
void with_aligned_rows(const Matrices& matrices, Executor& executor,
                       const std::function<void(const Matrices&)>& launch,
                       int64_t most_bytes = kMostRealignedBytes);

}  // namespace tlt::jit
