#include "tuning/cpu_tiling.h"

#include <algorithm>
#include <array>

#include "support/arithmetic.h"

namespace tlt {
namespace {

/// A block has one thread, and its copies do not run ahead.
constexpr Tiling tiles(int m, int n, int k) { return {m, n, k, 1, 1}; }

constexpr std::array kGemmTilings{tiles(1, 256, 32),  tiles(4, 256, 32),    tiles(16, 128, 64),
                                  tiles(64, 64, 128), tiles(128, 256, 128), tiles(256, 256, 128)};

constexpr double kCyclesToPack = 0.5;  // One element.

/// The cycles of one step of k in one block: two vector multiply-adds a cycle, and the packing.
double cycles_a_step(const Tiling& tiling, const Target& target) {
  return tiling.block_m * tiling.block_n / (target.vector_bytes / 2.0) +
         kCyclesToPack * (tiling.block_m + tiling.block_n);
}

}  // namespace

Tiling cpu_tiling(const GemmProblem& problem, const Target& target, int processors) {
  return std::ranges::min(kGemmTilings, {}, [&](const Tiling& tiling) {
    const int64_t blocks =
        problem.batch * ceil_div(problem.m, tiling.block_m) * ceil_div(problem.n, tiling.block_n);
    const int64_t steps = ceil_div(blocks, processors) * round_up(problem.k, tiling.block_k);
    return static_cast<double>(steps) * cycles_a_step(tiling, target);
  });
}

Tiling cpu_tiling(const AttentionProblem& problem, const Target& /*target*/, int /*processors*/) {
  const int64_t queries = problem.query_length;
  const int block_m = queries <= 2 ? 1 : queries <= 48 ? 16 : 128;
  return tiles(block_m, 64, static_cast<int>(problem.head_size));
}

}  // namespace tlt
