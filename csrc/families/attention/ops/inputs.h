// What attention's operators share: checking their arguments, and making their results.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "families/attention/calls.h"
#include "families/attention/ops/score_options.h"

namespace tlt::ops {

enum Dimension : uint8_t { kBatch, kHeads, kLength, kHeadSize, kRank };

using WindowSize = std::optional<std::vector<int64_t>>;

inline const OptionalTensor kNone;

struct AttentionArguments {
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  const OptionalTensor& mask = kNone;
  double dropout_p = 0;
  const OptionalTensor& seed = kNone;
  bool is_causal;
  std::optional<double> scale;
  bool lower_right;
  // What a language model may add to plain attention:
  const ScoreOptions& scores;
  const WindowSize& window_size;
  const OptionalTensor& sinks;
  const OptionalTensor& cu_seqlens_q = kNone;
  const OptionalTensor& cu_seqlens_k = kNone;
  int64_t max_seqlen_q = 0;
  const OptionalTensor& block_table = kNone;
  const OptionalTensor& k_descale = kNone;
  const OptionalTensor& v_descale = kNone;
  /// The tensors are (batch, length, heads, head size), and k and v are caches of any batch size.
  bool is_cached = false;
};

inline constexpr int64_t kLargestHeadBackward = 256;

using Results = std::tuple<Tensor, Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

/// The forward's results, and the gradients of two of them.
struct Saved {
  const Tensor& grad_out;
  const Tensor& out;
  const Tensor& maxima;
  const Tensor& sums;
  const OptionalTensor& grad_sums;
};

struct AttentionInputs {
  /// Throws a UserError that names the argument, its value and the remedy.
  AttentionInputs(const char* operator_name, const AttentionArguments& arguments,
                  int64_t largest_head = 512);

  /// Runs the forward into results that have their data, or into new ones.
  void attend() const;
  Results forward();
  /// Checks them, and gives the layouts of dQ, dK and dV.
  jit::AttentionGradients gradients(const Saved& saved);
  void backward(const jit::AttentionGradients& gradients) const;

  Input q;
  Input k;
  Input v;
  /// With the layouts of the forward's results, but not their data.
  jit::AttentionOperands operands;
};

/// From (batch, length, heads, head size) to the programs' order, or back.
TensorArgument with_heads_and_length_swapped(TensorArgument tensor);

/// Dense, with `columns` innermost and the other dimensions in `model`'s order, so that a caller
/// who transposed an input can transpose the result back and view it. The fake kernels do the same.
TensorArgument layout_like(const TensorArgument& model, int64_t columns);

inline bool needs_seed(double dropout_p) { return dropout_p > 0 && dropout_p < 1; }

/// Requires the operands of plain attention. Throws a UserError, as `AttentionInputs` does.
void add_options(const AttentionArguments& options, const Input& q,
                 jit::AttentionOperands& operands);

}  // namespace tlt::ops
