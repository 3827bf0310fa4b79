// The tiles and knobs of a matrix product. Its Problem's variant has b contiguous along k, as the
// weight in `x @ w.T` is. An elaborate one has a second accumulator: that of a gated pair or, in
// float8, that of each step.
#pragma once

#include "tuning/tunable.h"

namespace tlt::jit {

constexpr Configuration tile_of(int m, int n, int k, int threads) {
  return {.block_m = m, .block_n = n, .block_k = k, .threads = threads};
}

const Tunable& tunable_gemm();

/// A grouped product is posed as a batch of equal groups, since only the device knows their sizes.
const Tunable& tunable_grouped_gemm();
const Tunable& tunable_grouped_sums();

/// The strips in which a float8 tile is multiplied, where threads add up each step's product
/// (kernels/strips.py).
int strip_count(const Configuration& tile);

/// Whether to compute a product's transpose, and so to pose it with m and n exchanged.
bool prefers_transpose(const Problem& problem, const Target& target);

}  // namespace tlt::jit
