#include "tuning/splits.h"

#include <algorithm>
#include <cmath>

#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int kMostWaves = 4;
constexpr double kBusyShare = 0.75;  ///< Of a step, for its busiest unit.
constexpr double kLeastGain = 0.08;  ///< For one more part to be worth its memory.

double cycles_of(const Sums& sums, const Rates& rates, int processors, int splits) {
  const int bytes = size_in_bytes(sums.dtype);
  const double products = is_half(sums.dtype) ? rates.products : rates.float32_products;
  const double busiest =
      std::max(sums.products / products, sums.loaded * bytes / rates.cache_bytes);
  const auto blocks = static_cast<double>(sums.blocks * splits);
  const double sharing = std::min<double>(sums.occupancy, std::ceil(blocks / processors));
  const double step = std::max(sharing * busiest / kBusyShare, rates.latency / 2);
  const double stored = sums.results * (splits > 1 ? 4 : bytes);
  const double ends = rates.latency + stored / rates.store_bytes;
  const double loop = static_cast<double>(ceil_div(sums.steps, splits)) * step;
  const double waves = blocks / processors / sums.occupancy;
  // Uneven tiles go longest first, so the short ones fill the last wave's gaps.
  const double busy = std::max(std::ceil(waves) * ((2 * sums.mean_share - 1) * loop + ends),
                               std::max(loop + ends, waves * (sums.mean_share * loop + ends)));
  return busy + (splits > 1 ? rates.launch + blocks * stored / rates.memory_bytes : 0);
}

}  // namespace

int best_splits(const Sums& sums, const Target& target, int processors, int most) {
  if (target.platform == Platform::Cpu || sums.blocks <= 0) return 1;
  const int64_t room = int64_t{kMostWaves} * processors * sums.occupancy / sums.blocks;
  const int64_t limit = std::min({room, sums.steps, int64_t{most}});
  int best = 1;
  double least = cycles_of(sums, target.rates, processors, 1);
  for (int splits = 2; splits <= limit; ++splits) {
    const double cycles = cycles_of(sums, target.rates, processors, splits);
    if (cycles > least * (1 - kLeastGain)) continue;
    best = splits;
    least = cycles;
  }
  return best;
}

}  // namespace tlt
