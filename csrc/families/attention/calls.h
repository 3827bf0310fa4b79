// From attention's tensors to calls of the programs in kernels/.
#pragma once

#include <optional>

#include "jit/executor.h"

namespace tlt::jit {

enum Dimension : int8_t { kBatch, kHeads, kLength, kColumns };

/// With a window, a packed batch or a cache, a kernel adds up to three lengths in 32 bits.
inline constexpr int64_t kLongestSequence = int64_t{1} << 29;

/// The keys that a query sees before its own place, and, if the call is causal, after it.
struct Window {
  int64_t left = kLongestSequence;
  int64_t right = 0;
};

/// What says which of a cache's slots are in use. Each tensor has an int32 for each sequence.
struct CacheUse {
  std::optional<TensorArgument> lengths;  ///< Before the call. Without them, zero.
  std::optional<TensorArgument> items;
  std::optional<TensorArgument> pads;
  int64_t appended = 0;     ///< Adds to each length.
  bool is_checked = false;  ///< By an earlier launch. Otherwise attention's own kernels do that.
};

/// Sequences that follow one another in one tensor.
struct PackedBatch {
  /// int32, with one more entry than there are sequences. The device checks them.
  TensorArgument query_offsets;
  TensorArgument key_offsets;
  int64_t longest_query = 0;  ///< Only guides the choice of tiles.

  [[nodiscard]] int64_t sequences() const { return query_offsets.sizes[0] - 1; }
  /// With the two that stand for the tensors' unused ends.
  [[nodiscard]] int64_t planned_sequences() const { return sequences() + 2; }
};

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
  std::optional<Window> window{};
  /// Of kernels/score_options.py. Their tensors are (sequences, heads, queries).
  Functions score_options{};
  std::optional<TensorArgument> sinks{};  ///< (1, heads, queries)
  std::optional<PackedBatch> packed{};
  // The rest is only for the forward.
  std::optional<CacheUse> cache{};
  /// int32, (sequences, pages). The items of k and v are then pages.
  std::optional<TensorArgument> pages{};
  int64_t splits = 0;  ///< If positive, the blocks that share a tile's keys where several would.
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
void attention_backward(const AttentionOperands& operands, const AttentionGradients& gradients,
                        Executor& executor);

}  // namespace tlt::jit
