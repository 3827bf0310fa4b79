#include "families/attention/splits.h"

#include <algorithm>

#include "families/attention/tuning.h"
#include "jit/configurations.h"
#include "support/arithmetic.h"
#include "tuning/splits.h"

namespace tlt::jit {
namespace {

/// Blocks that own `owned` of a sequence's rows on one side, and walk `length` on the other.
Sums walk_of(const TiledCall& call, int64_t keys, int64_t length, int owned, int walked) {
  const AttentionOperands& operands = call.operands;
  const auto [shorter, longer] = std::minmax(keys, call.problem.m);
  Sums sums{.steps = ceil_div(length, walked),
            .dtype = call.problem.dtype,
            .occupancy = call.tiling.occupancy};
  const int64_t seen = operands.window ? operands.window->left + operands.window->right : length;
  if (operands.causal && seen + owned < length) {
    sums.steps = ceil_div(seen + owned, walked);
  } else if (operands.causal && longer > 0) {
    sums.mean_share = 1 - 0.5 * static_cast<double>(shorter) / static_cast<double>(longer);
  }
  const double columns = call.tiling.block_k + call.tiling.block_v;
  sums.loaded = walked * columns;
  sums.products = owned * sums.loaded;
  return sums;
}

/// `splits_at` answers for a number of keys.
int decide(const TiledCall& call, Splitting splitting, const auto& splits_at) {
  const Trial* trial = current_trial();
  if (splitting == Splitting::Never || (trial != nullptr && !trial->splits_sums)) return 1;
  if (splitting == Splitting::AsNeeded) return splits_at(usual_keys(call.operands));
  // Many keys make the forward's sums long, and few leave the backward short of blocks.
  int most = splits_at(kLongestSequence);
  for (int64_t tiles = 1; tiles <= 4 * int64_t{call.device.processors}; ++tiles)
    most = std::max(most, splits_at(tiles * call.tiling.block_n));
  return most;
}

}  // namespace

KeySplits key_splits(const TiledCall& call, Splitting splitting) {
  constexpr int kFewSplits = 16;
  const auto& [operands, problem, tiling, device] = call;
  if (problem.m <= kFewQueries || tiling.splits > 1 || is_batch_invariant())
    return {tiling.splits, tiling.splits <= kFewSplits ? kFewSplits : kMostSplits};
  const int64_t blocks = problem.batch * ceil_div(problem.m, tiling.block_m) *
                         ceil_div(std::max<int64_t>(problem.n, 1), tiling.block_v);
  const int most = blocks * kFewSplits < device.processors ? kMostSplits : kFewSplits;
  const auto splits_at = [&](int64_t keys) {
    if (call.operands.causal && !call.operands.lower_right) keys = std::min(keys, call.problem.m);
    Sums sums = walk_of(call, keys, keys, call.tiling.block_m, call.tiling.block_n);
    sums.blocks = blocks;
    sums.results = static_cast<double>(call.tiling.block_m) * call.tiling.block_v;
    return best_splits(sums, *call.device.target, call.device.processors, most);
  };
  return {decide(call, splitting, splits_at), most};
}

QuerySplits query_splits(const TiledCall& call, bool adds_parts, Splitting splitting) {
  constexpr double kGemms = 2.5;  // For each of the forward's.
  const Configuration& tiling = call.tiling;
  const int64_t kv_heads = std::max<int64_t>(call.operands.k.sizes[kHeads], 1);
  const int64_t group = std::max<int64_t>(call.operands.q.sizes[kHeads] / kv_heads, 1);
  const int count = decide(call, splitting, [&](int64_t keys) {
    Sums sums = walk_of(call, keys, call.problem.m, tiling.block_n, tiling.block_m);
    sums.blocks = call.problem.batch / group * ceil_div(keys, tiling.block_n);
    sums.products *= kGemms;
    sums.results = static_cast<double>(tiling.block_n) * (tiling.block_k + tiling.block_v);
    sums.laps = group;
    sums.adds_parts = adds_parts;
    return best_splits(sums, *call.device.target, call.device.processors);
  });
  const auto heads = static_cast<int>(std::min<int64_t>(count, group));
  return {heads, count / heads};
}

int mask_splits(const TiledCall& call, const TensorArgument& d_mask) {
  const int64_t side = call.tiling.block_m;
  const int64_t planes = d_mask.sizes[kBatch] * d_mask.sizes[kHeads];
  const int64_t rows = ceil_div(d_mask.sizes[kLength], side);
  if (planes * rows == 0) return 1;
  const auto loaded = static_cast<double>(2 * side * (call.tiling.block_k + call.tiling.block_v));
  const int64_t in_a_use =
      d_mask.sizes[kColumns] == 1 ? ceil_div(usual_keys(call.operands), side) : 1;
  const Sums sums{.blocks = planes * rows * ceil_div(d_mask.sizes[kColumns], side),
                  .steps = call.problem.batch / planes * (ceil_div(call.problem.m, side) / rows),
                  .dtype = call.problem.dtype,
                  .products = loaded / 2 * static_cast<double>(side * in_a_use),
                  .loaded = loaded * static_cast<double>(in_a_use),
                  .results = static_cast<double>(side * side)};
  return best_splits(sums, *call.device.target, call.device.processors, call.device.processors);
}

}  // namespace tlt::jit
