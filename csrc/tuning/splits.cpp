#include "tuning/splits.h"

#include <algorithm>
#include <cmath>

#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int kMostWaves = 4;
constexpr int kMostAddedWaves = 16;
constexpr double kDrift = 0.02;  ///< Of a step, for each further lap.
constexpr double kMostDrift = 0.5;
constexpr double kTail = 0.7;        ///< Of what the longest block takes beyond the mean.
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
  const int64_t turns = std::max<int64_t>(splits / sums.laps, 1);
  const auto laps = static_cast<double>(ceil_div(sums.laps * turns, splits));
  // Uneven blocks drift further apart in each lap, and so share less of what the cache holds.
  const bool drifts = sums.adds_parts && sums.mean_share < 1;
  const double drift = drifts ? std::min(kDrift * (laps - 1), kMostDrift) : 0;
  const double lap = static_cast<double>(ceil_div(sums.steps, turns)) * step * (1 + drift);
  const double loop = laps * lap;
  const double mean = sums.mean_share * static_cast<double>(sums.laps * turns) / splits * lap;
  const double waves = blocks / processors / sums.occupancy;
  // Uneven tiles go longest first, so the short ones fill most of the last wave's gaps.
  const double tail = sums.adds_parts ? kTail * (loop - mean) : 0;
  const double busy = std::max(
      {std::ceil(waves) * (2 * mean - loop + ends), loop + ends, waves * (mean + ends) + tail});
  if (splits == 1) return busy;
  // One sum is cleared, fetched for the additions, and rounded.
  const double moved = sums.adds_parts ? 3 * static_cast<double>(sums.blocks) : blocks;
  return busy + rates.launch + moved * stored / rates.memory_bytes;
}

}  // namespace

int best_splits(const Sums& sums, const Target& target, int processors, int most) {
  if (target.platform == Platform::Cpu || sums.blocks <= 0) return 1;
  const int64_t waves = sums.adds_parts ? kMostAddedWaves : kMostWaves;
  const int64_t room = waves * processors * sums.occupancy / sums.blocks;
  const int64_t limit = std::min({room, sums.steps * sums.laps, int64_t{most}});
  int best = 1;
  double least = cycles_of(sums, target.rates, processors, 1);
  for (int splits = 2; splits <= limit; ++splits) {
    if (splits > sums.laps && splits % sums.laps != 0) continue;
    const double cycles = cycles_of(sums, target.rates, processors, splits);
    if (cycles > least * (1 - (sums.adds_parts && best > 1 ? 0 : kLeastGain))) continue;
    best = splits;
    least = cycles;
  }
  return best;
}

}  // namespace tlt
