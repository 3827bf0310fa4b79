// What a configuration is chosen for, and what it holds.
#pragma once

#include <cstdint>

#include "support/dtype.h"
#include "support/specialization.h"
#include "target/target.h"

namespace tlt {

class Tunable;

inline constexpr int kMostSplits = 64;

/// A call of a shipped program. Its result is `batch` matrices of m x n, and its first product sums
/// over k. The program's `Tunable` says what they stand for, and names the last two traits.
struct Problem {
  const Tunable* program = nullptr;
  DType dtype = DType::Float32;
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool aligned = true;     ///< Every operand has an aligned TensorClass with a unit dimension.
  bool variant = false;    ///< It has the second of the program's two ways to walk its tensors.
  bool elaborate = false;  ///< It needs more registers.

  // Only the recommendation sees these: one tuned configuration serves all kinds.
  bool is_brief = false;    ///< Its loop has so few steps that a tile's start and end matter most.
  bool is_upright = false;  ///< Its tiles would load or store slowly if their gemms were turned.
  int function_parts = 0;   ///< The size of a caller's own function on each element, if it has one.
  /// Its sums must go in the same order for any `batch` and `m`, so it takes no tuned
  /// configuration.
  bool is_invariant = false;

  bool operator==(const Problem&) const = default;

  /// Whether it takes the fast path: narrow operands that move in whole vectors.
  [[nodiscard]] bool is_plain() const { return aligned && is_narrow_float(dtype); }
  /// The problem that stands for this one and its neighbours. They all get one configuration.
  [[nodiscard]] Problem rounded() const;
};

/// A problem on one kind of device.
struct Task {
  Problem problem;
  const Target* target;
  int processors;

  bool operator==(const Task&) const = default;
  [[nodiscard]] Task rounded() const { return {problem.rounded(), target, processors}; }
};

/// The first eight go to the program, and the rest are the compiler's Options. A program need not
/// have them all.
struct Configuration {
  int block_m = 0;
  int block_n = 0;
  int block_k = 0;
  int block_v = 0;
  int threads = 1;
  int stages = 1;
  int splits = 1;  ///< The blocks that share one tile's sum.
  int band = 16;   ///< The rows of tiles that the blocks go through together.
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
