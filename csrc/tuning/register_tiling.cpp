#include "tuning/register_tiling.h"

#include <algorithm>
#include <array>

#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr std::array<Tiling, 4> kGemms{
    {{256, 256, 64, 512, 2}, {128, 128, 64, 256, 2}, {64, 64, 64, 256, 2}, {16, 128, 64, 256, 2}}};

}  // namespace

Tiling register_tiling(const GemmProblem& problem, const Target& target, int processors) {
  if (!problem.aligned || !is_half(problem.dtype)) {
    return problem.m > 64 ? Tiling{128, 128, 32, 256, 2} : Tiling{64, 64, 32, 4 * target.lanes, 2};
  }
  return std::ranges::min(kGemms, {}, [&](const Tiling& tiling) {
    const int64_t tiles =
        problem.batch * ceil_div(problem.m, tiling.block_m) * ceil_div(problem.n, tiling.block_n);
    return ceil_div(tiles, processors) * (tiling.block_m + tiling.block_n);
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
  const int keys = row_bytes <= 256 && problem.aligned ? 64 : row_bytes <= 512 ? 32 : 16;
  const int rows = row_bytes <= 256 && problem.aligned ? 32 : 16;  // Of each warp.
  const bool fills = problem.query_length > 4 * rows &&
                     2 * problem.heads * ceil_div(problem.query_length, 8 * rows) > processors;
  return fills ? Tiling{8 * rows, keys, columns, 8 * target.lanes, 2}
               : Tiling{64, keys, columns, threads, 2};
}

}  // namespace tlt
