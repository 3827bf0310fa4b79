#include "tuning/configure.h"

#include <algorithm>
#include <span>

#include "support/arithmetic.h"
#include "tuning/cpu_tiling.h"
#include "tuning/register_tiling.h"

namespace tlt {
namespace {

// Largest first. Deeper rings make up for the smaller tiles' shorter steps.
constexpr Tiling kWarpgroupGemms[]{{128, 256, 64, 256, 4}, {128, 128, 64, 256, 6},
                                   {128, 64, 128, 256, 4}, {64, 128, 64, 128, 8},
                                   {64, 96, 128, 128, 5},  {64, 64, 128, 128, 6}};
// For a few columns, which is how a product with a few rows arrives.
constexpr int kFewColumns = 32;
constexpr Tiling kSixteenColumns{64, 16, 256, 128, 5};
constexpr Tiling kThirtyTwoColumns{64, kFewColumns, 256, 128, 4};

constexpr int kMostSplits = 64;  // As in kernels/attention.py.

/// What a tile costs follows the rows and columns that it loads, since the L2 cache is the limit.
/// The tiles of one wave take that time together.
Tiling cheapest(std::span<const Tiling> candidates, const GemmProblem& problem, int processors) {
  return std::ranges::min(candidates, {}, [&](const Tiling& tiling) {
    const int64_t tiles =
        problem.batch * ceil_div(problem.m, tiling.block_m) * ceil_div(problem.n, tiling.block_n);
    return ceil_div(tiles, processors) * (tiling.block_m + tiling.block_n);
  });
}

// Each of these sees the wider of the head size and the value size as the head size.

Tiling warpgroup_forward(const AttentionProblem& problem, int processors) {
  const int columns = static_cast<int>(problem.head_size);
  if (!is_half(problem.dtype)) return {64, columns <= 256 ? 32 : 16, columns, 128, 2};
  if (!problem.aligned || columns > 256) return {64, columns <= 128 ? 64 : 32, columns, 128, 2};
  const int keys = columns <= 128 ? 128 : columns <= 192 && !problem.elaborate ? 96 : 64;
  const int64_t large_tiles = problem.heads * ceil_div(problem.query_length, 128);
  if (problem.query_length <= 64 || 2 * large_tiles <= processors)
    return {64, keys, columns, 128, 2};
  // Small heads are bound by the softmax, which a third warpgroup hides.
  // Its larger tile wastes more at the end of the queries, and on the diagonal.
  if (columns <= 64 && problem.query_length >= (problem.causal ? 4096 : 1024) && !problem.elaborate)
    return {192, keys, columns, 384, 2};
  return {128, keys, columns, 256, 2};
}

/// Two accumulators of `block_n` keys fill half of the registers.
Tiling warpgroup_backward(const AttentionProblem& problem) {
  const int columns = static_cast<int>(problem.head_size);
  if (!is_half(problem.dtype))
    return {columns <= 64 ? 32 : 16, columns <= 128 ? 64 : 32, columns, 128, 2};
  if (columns > 128) return {64, 64, columns, 256, 1};
  if (!problem.aligned) return {64, 128, columns, 256, 1};
  return {columns <= 64 && !problem.elaborate ? 128 : 64, 128, columns, 256, 2};
}

Tiling attention_tiling(const AttentionProblem& problem, const Target& target, int processors) {
  if (target.platform == Platform::Cpu) return cpu_tiling(problem, target, processors);
  if (!target.warpgroup_gemm) return register_tiling(problem, target, processors);
  return problem.backward ? warpgroup_backward(problem) : warpgroup_forward(problem, processors);
}

}  // namespace

// wgmma takes 64 rows at least, but as few as 8 columns.
bool prefers_transpose(const GemmProblem& problem, const Target& target) {
  return target.warpgroup_gemm && problem.aligned && is_half(problem.dtype) &&
         problem.m <= kFewColumns && problem.n > kFewColumns;
}

Tiling configure(const GemmProblem& problem, const Target& target, int processors) {
  if (target.platform == Platform::Cpu) return cpu_tiling(problem, target, processors);
  if (!target.warpgroup_gemm) return register_tiling(problem, target, processors);
  if (!problem.aligned || !is_half(problem.dtype)) {
    return problem.m > 64 ? Tiling{128, 128, 32, 256, 2} : Tiling{64, 64, 32, 4 * target.lanes, 2};
  }
  if (problem.n <= kFewColumns) return problem.n <= 16 ? kSixteenColumns : kThirtyTwoColumns;
  return cheapest(kWarpgroupGemms, problem, processors);
}

AttentionTiling configure(const AttentionProblem& problem, const Target& target, int processors) {
  // A warpgroup's half of dQ must be whole panels of shared memory.
  const bool whole_panels = target.warpgroup_gemm && problem.backward && is_half(problem.dtype);
  const int64_t multiple = target.platform == Platform::Cpu ? 1 : whole_panels ? 64 : 32;
  const auto padded = [&](int64_t size) {
    return static_cast<int>(round_up(std::max<int64_t>(size, 1), multiple));
  };
  // A GPU's accumulators hold 256 columns at most.
  const int64_t parts = target.platform != Platform::Cpu && problem.value_size > 256 ? 2 : 1;
  const int block_k = padded(problem.head_size);
  const int block_v = padded(ceil_div(problem.value_size, parts));

  AttentionProblem widest = problem;
  widest.head_size = std::max(block_k, block_v);
  AttentionTiling tiling{attention_tiling(widest, target, processors), block_v};
  tiling.block_k = block_k;
  if (target.platform != Platform::Cpu && !problem.backward && problem.query_length <= 16) {
    tiling.splits = static_cast<int>(std::clamp<int64_t>(
        processors / std::max<int64_t>(problem.heads * parts, 1), 1, kMostSplits));
  }
  return tiling;
}

}  // namespace tlt
