#include "tuning/configure.h"

#include <algorithm>
#include <span>

#include "support/arithmetic.h"
#include "tuning/cpu_tiling.h"
#include "tuning/register_tiling.h"

namespace tlt {
namespace {

// Largest first. Deeper rings make up for the smaller tiles' shorter steps.
constexpr Tiling kWarpgroupGemms[]{
    {128, 256, 64, 256, 4}, {128, 128, 64, 256, 6}, {64, 128, 64, 128, 8}, {64, 64, 64, 128, 8}};

/// What a tile costs follows the rows and columns that it loads, since the L2 cache is the limit.
/// The tiles of one wave take that time together.
Tiling cheapest(std::span<const Tiling> candidates, const GemmProblem& problem, int processors) {
  return std::ranges::min(candidates, {}, [&](const Tiling& tiling) {
    const int64_t tiles =
        problem.batch * ceil_div(problem.m, tiling.block_m) * ceil_div(problem.n, tiling.block_n);
    return ceil_div(tiles, processors) * (tiling.block_m + tiling.block_n);
  });
}

Tiling warpgroup_attention(const AttentionProblem& problem, int columns, int processors) {
  const int keys = columns <= 128 ? 128 : columns <= 192 ? 96 : 64;
  const int64_t large_tiles = problem.heads * ceil_div(problem.query_length, 128);
  if (problem.query_length <= 64 || 2 * large_tiles <= processors)
    return {64, keys, columns, 128, 2};
  // Small heads are bound by the softmax, which a third warpgroup hides.
  if (columns <= 64 && problem.query_length >= 2048) return {192, keys, columns, 384, 2};
  return {128, keys, columns, 256, 2};
}

}  // namespace

Tiling configure(const GemmProblem& problem, const Target& target, int processors) {
  if (target.platform == Platform::Cpu) return cpu_tiling(problem, target, processors);
  if (!target.warpgroup_gemm) return register_tiling(problem, target, processors);
  if (!problem.aligned || !is_half(problem.dtype)) {
    return problem.m > 64 ? Tiling{128, 128, 32, 256, 2} : Tiling{64, 64, 32, 4 * target.lanes, 2};
  }
  return cheapest(kWarpgroupGemms, problem, processors);
}

Tiling configure(const AttentionProblem& problem, const Target& target, int processors) {
  if (target.platform == Platform::Cpu) return cpu_tiling(problem, target, processors);
  if (!target.warpgroup_gemm) return register_tiling(problem, target, processors);
  const int columns = static_cast<int>(round_up(std::max<int64_t>(problem.head_size, 1), 32));
  if (is_half(problem.dtype) && problem.aligned)
    return warpgroup_attention(problem, columns, processors);
  return {64, columns <= 128 && is_half(problem.dtype) ? 64 : 32, columns, 128, 2};
}

}  // namespace tlt
