#include "tuning/cpu_tiling.h"

#include <algorithm>
#include <array>

#include "support/arithmetic.h"

namespace tlt {
namespace {

/// A block has one thread, and its copies do not run ahead.
constexpr Tiling tiles(int m, int n, int k) { return {m, n, k, 1, 1}; }

/// With few rows, b is streamed from memory, so its tile is long whichever way b is contiguous.
/// The largest tiles about fill 512 KB of second-level cache. On Zen 3, at 1024 cubed, 128 x 128
/// was 13% slower than 256 x 256, and 512 x 512 no faster.
constexpr std::array kGemmTilings{tiles(1, 768, 16),  tiles(1, 256, 16),    tiles(1, 48, 256),    //
                                  tiles(4, 768, 16),  tiles(4, 256, 16),    tiles(4, 48, 256),    //
                                  tiles(16, 256, 16), tiles(16, 48, 256),   tiles(32, 256, 128),  //
                                  tiles(64, 64, 64),  tiles(128, 256, 128), tiles(256, 256, 128)};

// In cycles.
constexpr double kFetch = 0.5;  // For one element of an operand.
constexpr double kNewRow = 40;  // For the cache and TLB misses at the start of a row of a tile.

double cycles_a_step(const GemmProblem& problem, const Tiling& tiling, const Target& target) {
  const double m = tiling.block_m;
  const double n = tiling.block_n;
  const double k = tiling.block_k;
  const double multiply_adds_a_cycle = 2 * (target.vector_bytes / 4.0);
  const double rows = m + (problem.b_transposed ? n : k);
  return m * n * k / multiply_adds_a_cycle + kFetch * (m + n) * k + kNewRow * rows;
}

}  // namespace

Tiling cpu_tiling(const GemmProblem& problem, const Target& target, int processors) {
  return std::ranges::min(kGemmTilings, {}, [&](const Tiling& tiling) {
    const int64_t blocks =
        problem.batch * ceil_div(problem.m, tiling.block_m) * ceil_div(problem.n, tiling.block_n);
    const int64_t steps = ceil_div(blocks, processors) * ceil_div(problem.k, tiling.block_k);
    return static_cast<double>(steps) * cycles_a_step(problem, tiling, target);
  });
}

Tiling cpu_tiling(const AttentionProblem& problem, const Target& /*target*/, int processors) {
  const int64_t queries = problem.query_length;
  const int head_size = static_cast<int>(problem.head_size);
  if (problem.backward) return tiles(64, 64, head_size);
  if (queries <= 1) return tiles(1, 64, head_size);
  if (queries <= 8) return tiles(4, 64, head_size);
  if (queries <= 48) return tiles(16, 64, head_size);

  // Larger tiles pack each key for more queries, but waste more on the diagonal and at the edge.
  // On Zen 3, at length 1024 and head size 64, they gain 5% without a mask and lose 24% with one.
  constexpr int kLarge = 256;
  const int64_t blocks = ceil_div(queries, kLarge);
  const int64_t wasted = blocks * kLarge - queries + (problem.causal ? kLarge : 0);
  const bool is_large = head_size <= 128 && wasted * 32 <= queries &&
                        problem.heads * blocks >= int64_t{4} * processors;
  return is_large ? tiles(kLarge, 128, head_size) : tiles(64, 64, head_size);
}

}  // namespace tlt
