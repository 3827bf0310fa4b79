// From attention's tensors to calls of the programs in kernels/.
#pragma once

#include <optional>

#include "families/attention/user_functions.h"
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

/// FlexAttention's `BlockMask`. For each row of blocks, int32 counts and indices list those that
/// the mask's function decides, and those that are full. The items and the heads may be broadcast.
struct BlockLists {
  TensorArgument counts;
  TensorArgument indices;
  std::optional<TensorArgument> full_counts;
  std::optional<TensorArgument> full_indices;
  int64_t rows = 0;  ///< Of a block.
  int64_t columns = 0;
};

/// What FlexAttention adds to plain attention.
struct Flex {
  Captures captures;
  const UserFunctions* functions = nullptr;
  std::optional<BlockLists> lists{};
  bool has_exact_maxima = false;  ///< Otherwise a row's shift may lag behind its largest score.

  [[nodiscard]] Functions declared() const {
    return {{&functions->declaration, {}, {}, captures.tensors, captures.numbers}};
  }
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
  const Flex* flex = nullptr;  ///< Its score function must also be among the options.
  // The rest is only for the forward.
  std::optional<CacheUse> cache{};
  /// int32, (sequences, pages). The items of k and v are then pages.
  std::optional<TensorArgument> pages{};
  /// float32, (sequences, KV heads): what 8-bit k and v are multiplied by.
  std::optional<TensorArgument> k_scales{};
  std::optional<TensorArgument> v_scales{};
  int64_t splits = 0;  ///< If positive, the blocks that share a tile's keys where several would.

  [[nodiscard]] std::array<int64_t, 4> scores_shape() const {
    return {q.sizes[kBatch], q.sizes[kHeads], q.sizes[kLength], k.sizes[kLength]};
  }
  /// The most keys that one sequence can have.
  [[nodiscard]] int64_t capacity() const {
    return k.sizes[kLength] * (pages ? pages->sizes[1] : 1);
  }
  [[nodiscard]] const BlockLists* lists() const {
    return flex != nullptr && flex->lists ? &*flex->lists : nullptr;
  }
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
  /// For each captured tensor that needs a gradient, float32 zeros of one dimension to add it to.
  std::vector<std::optional<TensorArgument>> d_captured{};
};

/// A sequence's, as far as the host knows: a cache counts as full, and a packed batch as even.
int64_t usual_keys(const AttentionOperands& operands);

/// With few queries no key depends on the number of keys, so decoding compiles once.
void attention_forward(const AttentionOperands& operands, Executor& executor);
void attention_backward(const AttentionOperands& operands, const AttentionGradients& gradients,
                        Executor& executor);

}  // namespace tlt::jit
