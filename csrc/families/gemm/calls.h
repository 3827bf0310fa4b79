// From a batched, broadcasting matrix product to calls of kernels/gemm.py.
//
// The program has one batch dimension. Neighbouring dimensions are merged wherever every tensor's
// strides allow, the innermost ones into M if they share one b. The largest that remains is the
// program's batch, and each index of the others is a call of its own.
//
//   a (8, 512, K)     b (K, N)                                1 call, M = 4096
//   a (8, 16, M, K)   b (8, 16, K, N)                         1 call, batch 128
//   a (8, 16, M, K)   b (16, K, N), shared by the 8 items     8 calls, batch 16
#pragma once

#include "jit/executor.h"

namespace tlt::jit {

/// Broadcasting lines dimensions up from the last, whose place is 1. A missing one has size 1.
constexpr int64_t size_from_end(const TensorArgument& tensor, int place) {
  return place <= tensor.rank ? tensor.sizes[tensor.rank - place] : 1;
}

/// out = activation(a @ b * scale_a * scale_b + bias) * (a @ up + up_bias) + residual.
/// `out` is (..., M, N), contiguous and not empty. The other tensors broadcast against it.
struct GemmOperands {
  /// `kProduct` and `kUpProduct` take the two sums with their biases. Block scales stand in for
  /// the others, and have their own last two sizes: (M, K / 128), and (K / 128, N / 128 or N).
  enum Name : uint8_t {
    kA,
    kB,
    kBias,
    kOut,
    kResidual,
    kProduct,
    kUp,
    kUpBias,
    kUpProduct,
    kScaleA,
    kScaleB,
    kBlockScaleA,
    kBlockScaleB,
    kCount
  };

  /// Whether it is the same for every row of the result.
  static constexpr bool is_right(int name) {
    return name == kB || name == kUp || name == kBlockScaleB;
  }

  /// Null for one that is absent.
  std::array<const TensorArgument*, kCount> tensors{};
  const Function* activation = nullptr;  ///< Of kernels/activations.py.
  bool fast_sums = false;                ///< float8 products may be summed in less than float32.
};

/// The operands of one call. Each has rank 3, or 0 if it is absent.
using Matrices = std::array<TensorArgument, GemmOperands::kCount>;

/// Throws a UserError if the device does not multiply the operands' kind of float8.
void launch_gemm(const GemmOperands& given, Executor& executor);

/// The same for runs of a's rows, each with its own b, scales of b and bias. All have rank 3.
void launch_scaled_runs(Matrices matrices, const TensorArgument& offs, Executor& executor);

}  // namespace tlt::jit
