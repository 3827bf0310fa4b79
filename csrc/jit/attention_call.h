// From attention's tensors to calls of the programs in kernels/.
#pragma once

#include <optional>

#include "jit/executor.h"

namespace tlt::jit {

/// The shapes are those that the programs declare. The last dimension of each result is packed.
struct AttentionOperands {
  TensorArgument q;
  TensorArgument k;
  TensorArgument v;
  TensorArgument out;
  TensorArgument maxima;
  TensorArgument sums;
  /// Of rank 4, with a size of 1 wherever it is broadcast.
  std::optional<TensorArgument> mask;
  /// One int64. Only a dropout strictly between 0 and 1 needs it.
  std::optional<TensorArgument> seed;
  double dropout = 0;
  double scale = 1;
  bool causal = false;
  bool lower_right = false;
};

struct AttentionGradients {
  TensorArgument d_out;
  TensorArgument dq;
  TensorArgument dk;
  TensorArgument dv;
  std::optional<TensorArgument> d_mask;  ///< Shaped as the mask.
  bool deterministic = false;
  /// Of the sums, with the maxima taken for constants.
  std::optional<TensorArgument> d_sums{};
};

/// No key depends on the number of keys, so decoding compiles once.
void attention_forward(const AttentionOperands& operands, Executor& executor);
void attention_backward(const AttentionOperands& operands, AttentionGradients gradients,
                        Executor& executor);

}  // namespace tlt::jit
