#include "families/attention/dq.h"

#include <algorithm>

#include "backends/cpu/tasks.h"
#include "jit/configurations.h"

namespace tlt::jit {
namespace {

// These are fitted to an H100's timings.
constexpr double kSumBytes = 12;        // That each element of the sum moves to and from memory.
constexpr double kBusyShare = 0.7;      // Of the matrix cores, in a kernel that adds.
constexpr double kScoreProducts = 64;   // The multiply-adds that take as long as a score's weight.
constexpr double kTicketCycles = 5000;  // From one block's addition to the next one's.

/// On the CPU gradients always repeat, so dQ is summed only where one thread takes a whole KV head.
bool cpu_may_sum(const AttentionOperands& operands, const Device& device) {
  if (device.processors == 1) return true;
  // A small call does not count its batch, since each change of that could compile a kernel. Nor
  // may the number of keys matter, so the queries stand for them.
  constexpr double kManyScores = 1 << 22;
  auto scores = static_cast<double>(operands.q.sizes[kLength]);
  for (const int side : {kBatch, kHeads, kLength})
    scores *= static_cast<double>(operands.q.sizes[side]);
  const int64_t items = scores < kManyScores ? 1 : operands.k.sizes[kBatch];
  const Expr groups = integer(items * operands.k.sizes[kHeads], DType::Int64);
  return !operands.packed && cpu::fills_threads(groups, device.processors).is(1);
}

/// What each way costs beyond the five gemms, in cycles of the whole card.
struct Costs {
  double added;
  double ordered;
  double recomputed;
};

Costs costs_of(const TiledCall& call, double queries, double keys) {
  const Rates& rates = call.device.target->rates;
  const double rate = kBusyShare * call.device.processors *
                      (is_half(call.problem.dtype) ? rates.products : rates.float32_products);
  const double head = call.tiling.block_k;
  const double value = call.tiling.block_v;
  const double weight = kScoreProducts * (call.problem.elaborate ? 3 : 1);
  const double sum = queries * head * kSumBytes / rates.memory_bytes;
  // The blocks of a head start one after another, and wait longer where their work differs.
  const double waits =
      keys / call.tiling.block_n * kTicketCycles +
      (call.problem.variant ? 0.25 : 0.1) * queries * keys * (3 * head + 2 * value) / rate;
  return {sum, 2 * sum + waits, queries * keys * (head + value + weight) / rate};
}

}  // namespace

int64_t mean_keys(const AttentionOperands& operands, const Problem& problem) {
  int64_t keys = usual_keys(operands);
  if (operands.packed) keys = std::max(keys, 2 * problem.m / 3);  // Long sequences count for more.
  if (operands.causal) {
    const int64_t diagonal = std::min(keys, problem.m);
    keys = (operands.lower_right ? keys : diagonal) - diagonal / 2;
  }
  const auto& window = operands.window;
  return window ? std::min(keys, window->left + window->right + 1) : keys;
}

Dq way_to_dq(const TiledCall& call, const Passes& passes, bool is_deterministic, int64_t keys) {
  const auto& [operands, problem, tiling, device] = call;
  const Target& target = *device.target;
  if (!passes.fits_dq) return Dq::Recomputed;
  if (target.platform == Platform::Cpu)
    return !is_deterministic && cpu_may_sum(operands, device) ? Dq::Added : Dq::Recomputed;

  // Under a mask, a block does not know how many others visit its queries before it.
  const bool may_order = target.tensor_copies && !operands.mask && operands.lists() == nullptr &&
                         !passes.has_value_kernel;
  if (is_deterministic && !may_order) return Dq::Recomputed;
  const Dq summed = is_deterministic ? Dq::Ordered : Dq::Added;
  const Trial* trial = current_trial();
  if (passes.shares_weights || (trial != nullptr && trial->prefers_sums)) return summed;

  double queries = 1;
  for (const int side : {kBatch, kHeads, kLength})
    queries *= static_cast<double>(operands.q.sizes[side]);
  const Costs costs = costs_of(call, queries, static_cast<double>(keys));
  if (is_deterministic) return costs.ordered < costs.recomputed ? summed : Dq::Recomputed;
  const bool is_cached =
      !problem.is_brief && queries * tiling.block_k * sizeof(float) < target.rates.cached_bytes;
  return is_cached || costs.added < costs.recomputed ? summed : Dq::Recomputed;
}

}  // namespace tlt::jit
