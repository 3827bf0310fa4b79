// From a batched, broadcasting matrix product to calls of kernels/gemm.py.
//
// The program has one batch dimension. Neighbouring dimensions are merged wherever every tensor's
// strides allow, the innermost ones into M if they share one b. The largest that remains is the
// program's batch, and each index of the others is a call of its own. Nothing is copied.
//
//   a (8, 512, K)     b (K, N)                                1 call, M = 4096
//   a (8, 16, M, K)   b (8, 16, K, N)                         1 call, batch 128
//   a (8, 16, M, K)   b (16, K, N), shared by the 8 items     8 calls, batch 16
#pragma once

#include <optional>

#include "jit/executor.h"

namespace tlt::jit {

/// Broadcasting lines dimensions up from the last, whose place is 1. A missing one has size 1.
constexpr int64_t size_from_end(const TensorArgument& tensor, int place) {
  return place <= tensor.rank ? tensor.sizes[tensor.rank - place] : 1;
}

class GemmCalls {
 public:
  /// `out` is (..., M, N), contiguous and not empty. The others broadcast against it.
  GemmCalls(const TensorArgument& a, const TensorArgument& b,
            const std::optional<TensorArgument>& bias, const TensorArgument& out);

  void launch(Executor& executor) const;

 private:
  enum Operand : uint8_t { kA, kB, kBias, kOut, kOperandCount };

  /// A batch dimension or M, with its stride in each operand.
  struct Dimension {
    int64_t size = 1;
    std::array<int64_t, kOperandCount> strides{};

    /// Takes in the dimension just outside this one, if together they step evenly.
    bool absorb(const Dimension& outer);
  };

  void launch_one(int64_t index, Executor& executor) const;

  bool has_bias_;
  /// Of rank 3, at the first call's place.
  std::array<TensorArgument, kOperandCount> operands_;
  /// The dimensions that calls step through. Unused ones have size 1.
  std::array<Dimension, kMaxRank> outer_;
};

}  // namespace tlt::jit
