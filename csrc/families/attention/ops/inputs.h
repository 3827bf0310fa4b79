// Checking the arguments that attention's operators share.
#pragma once

#include <optional>
#include <vector>

#include "families/attention/calls.h"
#include "families/attention/ops/score_options.h"

namespace tlt::ops {

inline constexpr int64_t kLargestHead = 512;

enum Dimension : uint8_t { kBatch, kHeads, kLength, kHeadSize, kRank };

using OptionalTensor = std::optional<Tensor>;
using WindowSize = std::optional<std::vector<int64_t>>;

/// Null, or what an optional argument holds.
template <class T>
const T* given(const std::optional<T>& argument) {
  return argument ? &*argument : nullptr;
}

/// What a language model may add to plain attention.
struct AttentionOptions {
  const ScoreOptions& scores;
  const std::vector<int64_t>* window_size = nullptr;
  const Tensor* sinks = nullptr;
  const Tensor* cu_seqlens_q = nullptr;
  const Tensor* cu_seqlens_k = nullptr;
  int64_t max_seqlen_q = 0;
  const Tensor* block_table = nullptr;
  /// The tensors are (batch, length, heads, head size), and k and v are caches of any batch size.
  bool is_cached = false;
};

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
  AttentionOptions options;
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

/// From (batch, length, heads, head size) to the programs' order, or back.
TensorArgument with_heads_and_length_swapped(TensorArgument tensor);

/// An input that must be on `q`'s device and have one of `dtypes`, and `shape`: -1 is any size.
Input checked_input(const Input& q, const char* name, const Tensor& tensor,
                    std::initializer_list<DType> dtypes, std::initializer_list<int64_t> shape,
                    const char* dimensions);

/// Dense, with `columns` innermost and the other dimensions in `model`'s order, so that a caller
/// who transposed an input can transpose the result back and view it. The fake kernels do the same.
TensorArgument layout_like(const TensorArgument& model, int64_t columns);

inline bool needs_seed(double dropout_p) { return dropout_p > 0 && dropout_p < 1; }

/// Requires the operands of plain attention. Throws a UserError, as `AttentionInputs` does.
void add_options(const AttentionOptions& options, const Input& q, jit::AttentionOperands& operands);

/// The slots that a sequence can have in k and v.
int64_t capacity_of(const jit::AttentionOperands& operands);

}  // namespace tlt::ops
