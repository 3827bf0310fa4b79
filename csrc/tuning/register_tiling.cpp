#include "tuning/register_tiling.h"

#include <algorithm>
#include <array>

#include "support/arithmetic.h"

namespace tlt {
namespace {

// Largest first. Four waves have a SIMD each, and so 256 AGPRs for the accumulator. The small tiles
// take more of k in a step, to keep as many bytes in flight.
constexpr std::array<Tiling, 9> kGemms{{{256, 256, 64, 256, 2},
                                        {256, 224, 64, 256, 2},
                                        {256, 192, 64, 256, 2},
                                        {256, 128, 64, 256, 2},
                                        {128, 128, 64, 256, 2},
                                        {128, 64, 64, 256, 2},
                                        {64, 64, 128, 256, 2},
                                        {16, 64, 256, 256, 2},
                                        {16, 16, 256, 64, 2}}};

/// From this many rounds of tiles on, the last one's idle processors matter less than the traffic
/// that smaller tiles add to every round.
constexpr int64_t kManyRounds = 4;

/// How many times the processors must each take a tile.
int64_t rounds_of(const Tiling& tiling, const GemmProblem& problem, int processors) {
  const int64_t tiles =
      problem.batch * ceil_div(problem.m, tiling.block_m) * ceil_div(problem.n, tiling.block_n);
  return ceil_div(tiles, processors);
}

/// A model, which no hardware has confirmed: for each k, a compute unit multiplies 1,024 pairs a
/// cycle and fetches 32 elements.
int64_t cost_of(const Tiling& tiling) {
  return tiling.block_m * tiling.block_n + 32 * (tiling.block_m + tiling.block_n);
}

}  // namespace

Tiling register_tiling(const GemmProblem& problem, const Target& target, int processors) {
  if (!problem.aligned || !is_half(problem.dtype)) {
    return problem.m > 64 ? Tiling{128, 128, 32, 256, 2} : Tiling{64, 64, 32, 4 * target.lanes, 2};
  }
  const Tiling& largest = kGemms.front();
  if (std::min(problem.m, problem.n) >= 4 * int64_t{largest.block_m} &&
      rounds_of(largest, problem, processors) >= kManyRounds) {
    return largest;
  }
  return std::ranges::min(kGemms, {}, [&](const Tiling& tiling) {
    return rounds_of(tiling, problem, processors) * cost_of(tiling);
  });
}

Tiling register_tiling(const AttentionProblem& problem, const Target& target, int processors) {
  const int columns = static_cast<int>(round_up(std::max<int64_t>(problem.head_size, 1), 32));
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  const int threads = 4 * target.lanes;
  if (problem.backward) {
    if (row_bytes <= 256 && is_half(problem.dtype)) return {32, 128, columns, threads, 2};
    return {16, row_bytes <= 512 ? 64 : 16, columns, threads, 2};
  }
  if (columns > 256) return {64, row_bytes <= 1024 ? 32 : 16, columns, threads, 2};
  // Two waves share a SIMD's registers only if a mask and dropout leave room for both.
  const bool is_light = row_bytes <= 256 && problem.aligned;
  const int keys = is_light && !problem.elaborate ? 64 : row_bytes <= 512 ? 32 : 16;
  if (problem.elaborate && row_bytes > 512) return {64, keys, columns, threads, 2};
  const int rows = is_light ? 32 : 16;  // Of each warp.
  const bool fills = problem.query_length > 4 * rows &&
                     2 * problem.heads * ceil_div(problem.query_length, 8 * rows) > processors;
  return fills ? Tiling{8 * rows, keys, columns, 8 * target.lanes, 2}
               : Tiling{64, keys, columns, threads, 2};
}

}  // namespace tlt
