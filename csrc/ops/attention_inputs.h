// Checking the arguments that attention's operators share.
#pragma once

#include <optional>

#include "jit/attention_call.h"
#include "ops/tensors.h"

namespace tlt::ops {

struct AttentionArguments {
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  const std::optional<Tensor>& mask;
  double dropout_p;
  const std::optional<Tensor>& seed;
  bool is_causal;
  std::optional<double> scale;
  bool lower_right;
};

struct AttentionInputs {
  /// Throws a UserError that names the argument, its value and the remedy.
  AttentionInputs(const char* operator_name, const AttentionArguments& arguments,
                  int64_t largest_head);

  Input q;
  Input k;
  Input v;
  /// With the layouts of the forward's results, but not their data.
  jit::AttentionOperands operands;
};

/// Dense, with `columns` innermost and the other dimensions in `model`'s order, so that a caller
/// who transposed an input can transpose the result back and view it. The fake kernels do the same.
TensorArgument layout_like(const TensorArgument& model, int64_t columns);

inline bool needs_seed(double dropout_p) { return dropout_p > 0 && dropout_p < 1; }

}  // namespace tlt::ops
