// What the host knows of runs of rows (kernels/runs.py), whose ends only the device reads.
#pragma once

#include <algorithm>
#include <utility>

#include "support/arithmetic.h"

namespace tlt::jit {

/// The plan's time grows with the square of their number.
inline constexpr int64_t kMostGroups = 65536;

/// The groups that can have a row, and their mean length.
inline std::pair<int64_t, int64_t> even_runs(int64_t rows, int64_t groups) {
  const int64_t used = std::max<int64_t>(std::min(rows, groups), 1);
  return {used, ceil_div(rows, used)};
}

/// The most tiles that any offsets could need. A run's first row starts a tile, and so do the rows
/// after the last run.
inline int64_t plan_slots(int64_t rows, int64_t groups, int64_t tile_rows) {
  const int64_t runs = std::min(rows, groups + 1);
  return runs + (rows - runs) / tile_rows;
}

}  // namespace tlt::jit
