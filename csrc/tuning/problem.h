// What a configuration is chosen for, and what it holds.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "support/dtype.h"
#include "support/specialization.h"

namespace tlt {

enum class Operation : uint8_t { Gemm, Attention, AttentionBackward };

/// The name of each one's program in kernels/.
inline constexpr std::array<std::string_view, 3> kProgramNames{"gemm", "flash_attn",
                                                               "flash_attn_backward"};

/// A call of a shipped program. Its result is `batch` matrices of m x n, and its first product sums
/// over k. So for attention these are the heads of the whole batch, the queries, the value size and
/// the head size. The number of keys is absent on purpose: it grows with every step of decoding.
struct Problem {
  Operation operation = Operation::Gemm;
  DType dtype = DType::Float32;
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool aligned = true;        ///< Every operand has an aligned TensorClass with a unit dimension.
  bool b_transposed = false;  ///< b is contiguous along k, as the weight in `x @ w.T` is.
  bool causal = false;
  /// It needs more registers. Attention does for a mask or dropout. A product does for a second
  /// accumulator: that of a gated pair or, in float8, that of each step.
  bool elaborate = false;

  bool operator==(const Problem&) const = default;

  /// Whether it takes the fast path: narrow operands that move in whole vectors.
  [[nodiscard]] bool is_plain() const { return aligned && is_narrow_float(dtype); }
  /// The problem that stands for this one and its neighbours. They all get one configuration.
  [[nodiscard]] Problem rounded() const;
};

/// The first seven are bound to the program's constants of the same names, and the rest are the
/// compiler's Options. In attention's backward a block owns `block_n` keys or queries, and takes
/// `block_m` of the others a step.
struct Configuration {
  int block_m = 0;
  int block_n = 0;
  int block_k = 0;  ///< For attention, the head size rounded up.
  int block_v = 0;  ///< The value size rounded up, or the part of it that one block takes.
  int threads = 1;
  int stages = 1;
  int splits = 1;  ///< The blocks that share one tile's k, or its keys.
  int held_operands = 0;
  int cluster_x = 1;
  int cluster_y = 1;
  int occupancy = 1;
  int waves_per_simd = 1;
  int mfma_size = 0;
  int xcd_order = 1;

  bool operator==(const Configuration&) const = default;
  [[nodiscard]] Options options() const;
};

}  // namespace tlt
