// Tile sizes for the shipped programs. Choosing times nothing and is cheap enough for every call.
#pragma once

#include <cstdint>

#include "support/dtype.h"
#include "target/target.h"

namespace tlt {

/// Each field is bound to the program's constant of the same name.
struct Tiling {
  int block_m = 0;
  int block_n = 0;
  int block_k = 0;  ///< For attention, the head size rounded up.
  int threads = 0;
  int stages = 0;

  bool operator==(const Tiling&) const = default;
};

/// In the backward, a block owns `block_n` keys or queries, and takes `block_m` of the others a
/// step.
struct AttentionTiling : Tiling {
  int block_v = 0;  ///< The value size rounded up, or the part of it that one block takes.
  int splits = 1;   ///< The blocks among which the forward shares one tile's keys.
};

struct GemmProblem {
  DType dtype = DType::Float32;
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool aligned = true;        ///< Both operands have an aligned TensorClass with a unit dimension.
  bool b_transposed = false;  ///< b is contiguous along k, as the weight in `x @ w.T` is.
};

/// Whether to compute the product's transpose, and so configure with m and n exchanged.
bool prefers_transpose(const GemmProblem& problem, const Target& target);

/// The key length is absent on purpose: it grows with every step of decoding.
struct AttentionProblem {
  DType dtype = DType::Float32;
  int64_t heads = 1;  ///< Over the whole batch.
  int64_t query_length = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;
  bool causal = false;
  bool elaborate = false;  ///< It has a mask or dropout, which need registers of their own.
  bool backward = false;
  bool aligned = true;  ///< Q, K and V all have an aligned TensorClass with a unit dimension.
};

Tiling configure(const GemmProblem& problem, const Target& target, int processors);
AttentionTiling configure(const AttentionProblem& problem, const Target& target, int processors);

}  // namespace tlt
