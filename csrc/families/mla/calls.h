// From multi-head latent attention to calls of kernels/mla.py and kernels/latent_cache.py.
#pragma once

#include "jit/executor.h"

namespace tlt::jit {

/// The parts of a cache's rows, each as (pages, 1, slots, columns). Only 8 bits come with scales.
struct LatentCache {
  TensorArgument latents;
  TensorArgument rotaries;
  std::optional<TensorArgument> scales{};

  /// Of `rows`, whose first `value_size` columns are latent. Rows of bytes hold that many E4M3
  /// numbers, then their scales, and then the rest in `dtype`.
  static LatentCache of(const TensorArgument& rows, int64_t value_size, DType dtype);
};

/// The bytes of a row in an 8-bit cache.
int64_t scaled_row_bytes(int64_t head_size, int64_t value_size, DType dtype);

/// It has either `pages` and `lengths`, or `indices`.
struct LatentAttention {
  TensorArgument q;  ///< (batch, tokens, heads, head size)
  LatentCache cache;
  std::optional<TensorArgument> pages{};
  std::optional<TensorArgument> lengths{};
  std::optional<TensorArgument> indices{};  ///< (batch, tokens, chosen)
  bool checks_indices = false;              ///< Otherwise any that is no slot stands for none.
  double scale = 1;
  bool causal = false;
  TensorArgument out{};  ///< Contiguous.
  TensorArgument lse{};  ///< (batch, tokens, heads)
  std::optional<TensorArgument> maxima{};
};

void latent_attention(const LatentAttention& operands, Executor& executor);

/// `rows` is (tokens, head size), and `slots` has a slot for each.
void append_latents(const LatentCache& cache, const TensorArgument& rows,
                    const TensorArgument& slots, Executor& executor);

}  // namespace tlt::jit
