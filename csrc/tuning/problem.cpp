#include "tuning/problem.h"

#include <algorithm>

#include "support/arithmetic.h"
#include "tuning/tunable.h"

namespace tlt {
namespace {

/// Up to a power of two, then a multiple of `step`, and at last to within 1 part in 32.
int64_t round_size(int64_t size, int64_t step) {
  const int64_t power = next_power_of_two(size);
  return size <= step ? power : round_up(size, std::max(step, power / 64));
}

}  // namespace

Problem Problem::rounded() const {
  constexpr int64_t kSmallestTile = 16;  // Sizes that need the same tiles stay together.
  Problem result = *this;
  result.batch = round_size(batch, 1);
  result.m = round_size(m, kSmallestTile);
  if (!program->has_fixed_widths) {
    result.n = round_size(n, kSmallestTile);
    result.k = round_size(k, 256);
  }
  return result;
}

Options Configuration::options() const {
  const auto narrow = [](int value) { return static_cast<int8_t>(value); };
  return {.holds_operands = held_operands != 0,
          .cluster = {narrow(cluster_x), narrow(cluster_y)},
          .occupancy = narrow(occupancy),
          .waves_per_simd = narrow(waves_per_simd),
          .matrix_size = narrow(mfma_size),
          .groups_by_die = xcd_order != 0};
}

}  // namespace tlt
