#include "families/attention/serving.h"

#include <algorithm>
#include <numeric>

#include "families/attention/arguments.h"
#include "families/attention/packed.h"
#include "families/attention/tuning.h"
#include "families/running_softmax.h"
#include "jit/spills.h"
#include "kernels/lanes.h"
#include "kernels/serve.h"

namespace tlt::jit {
namespace {

/// Without the plan a block takes a fixed share of one sequence. Up to so many slots, the longest
/// holds the others up for about as long as the plan and its merge would take.
constexpr int64_t kFewSlots = 4096;
/// From so many tokens in each sequence, the tiles of one head are full and many.
constexpr int64_t kManyTokens = 256;
/// From so many tokens on average, a packed batch's prefill hides its decoding.
constexpr int64_t kMostlyPrefill = 1024;
/// Of the keys and values that registers can hold.
constexpr int64_t kMostHeldColumns = 128;

int64_t group_of(const AttentionOperands& operands) {
  return operands.q.sizes[kHeads] / operands.k.sizes[kHeads];
}

int64_t most_tokens(const AttentionOperands& operands) {
  const int64_t tokens = operands.q.sizes[kLength];
  const auto& packed = operands.packed;
  if (!packed) return tokens;
  return std::clamp(packed->longest_query,
                    ceil_div(tokens, std::max<int64_t>(packed->sequences(), 1)), tokens);
}

int64_t slots_without_plan(const AttentionOperands& operands, int processors) {
  const int64_t walks = std::max<int64_t>(operands.q.sizes[kBatch] * operands.k.sizes[kHeads], 1);
  // A block that must wait for a place holds the others up in an even batch too.
  if (walks > 2 * int64_t{processors}) return kFewSlots / 2;
  return kFewSlots * std::clamp<int64_t>(processors / walks, 1, kMostSplits);
}

Problem problem_of(const kernels::serve::Serve& call, const AttentionOperands& operands,
                   const Target& target) {
  constexpr int64_t kWarpgroupRows = 64;
  const int64_t rows = most_tokens(operands) * call.group;
  // While one warpgroup has all the rows, memory sets the pace, as it does for a few.
  const bool is_short = target.warpgroup_gemm && rows <= kWarpgroupRows;
  return {.program = &tunable_attention(false),
          .dtype = operands.q.dtype,
          .batch = call.entries * operands.k.sizes[kHeads],
          .m = is_short ? std::min<int64_t>(rows, kFewQueries) : rows,
          .n = operands.v.sizes[kColumns],
          .k = operands.q.sizes[kColumns],
          .aligned = is_vectorizable(call.q.known) && is_vectorizable(call.k.known) &&
                     is_vectorizable(call.v.known),
          .variant = operands.causal && rows > kFewQueries,
          .elaborate = !call.change_score.empty() || is_float8(operands.k.dtype),
          // One block of a processor widens its keys while another multiplies.
          .is_brief = is_short && is_float8(operands.k.dtype)};
}

}  // namespace

bool suits_serving(const AttentionOperands& operands, const Device& device, int64_t capacity) {
  if (is_float8(operands.k.dtype)) return true;
  if ((!operands.cache && !operands.pages) || operands.dropout > 0 || operands.splits > 0 ||
      device.target->platform == Platform::Cpu)
    return false;
  const int64_t tokens = operands.q.sizes[kLength];
  const bool may_be_uneven =
      operands.q.sizes[kBatch] > 1 && capacity > slots_without_plan(operands, device.processors);
  if (operands.packed) return tokens < kMostlyPrefill * operands.packed->sequences();
  return tokens < kManyTokens && (may_be_uneven || (tokens > 1 && group_of(operands) > 1));
}

void serve(const AttentionOperands& operands, Executor& executor) {
  const Device& device = executor.device();
  const Target& target = *device.target;
  kernels::serve::Serve call{.out = classified_row_major(operands.out),
                             .sinks = operands.sinks,
                             .k_scales = operands.k_scales,
                             .v_scales = operands.v_scales};
  fill_common(call, operands, device);
  fill_cache(call, operands);
  if (operands.packed) call.bounds = bound_sequences(operands, executor);
  call.entries = operands.packed ? operands.packed->planned_sequences() : operands.q.sizes[kBatch];
  call.group = group_of(operands);
  // float16 holds 8-bit values and any weight, and one instruction widens two of them to it.
  const bool widens = is_float8(operands.k.dtype) && is_half(operands.q.dtype);
  call.gemm_dtype = widens ? DType::Float16 : operands.q.dtype;
  call.slack = slack_of(call);
  call.cuts_tiles = target.platform != Platform::Cpu && !is_batch_invariant();
  call.lands_narrow = is_float8(operands.k.dtype) && target.tensor_copies;
  // A few rows become the columns of wgmma, which then takes the keys from registers.
  call.holds_keys =
      call.lands_narrow && widens && !is_batch_invariant() &&
      most_tokens(operands) * call.group <= kFewQueries &&
      std::max(operands.q.sizes[kColumns], operands.v.sizes[kColumns]) <= kMostHeldColumns;

  const auto launch = [&](Configuration tiling, Executor& destination) {
    tiling.cluster_x = 1;
    if (call.holds_keys) tiling.block_m = kFewQueries;
    call.configure(tiling);
    call.block_k = tiling.block_k;
    call.block_v = tiling.block_v;
    call.whole_steps = whole_steps(operands, tiling);
    call.piece_rows = std::gcd(operands.pages ? call.page_size : 0, tiling.block_n);
    const int64_t in_a_lane =
        operands.k.sizes[kHeads] *
        std::max<int64_t>(ceil_div(operands.v.sizes[kColumns], tiling.block_v), 1);
    call.lanes = std::clamp<int64_t>(int64_t{device.processors} * tiling.occupancy / in_a_lane, 1,
                                     kernels::lanes::kMostLanes);
    call.part_rows = std::min<int64_t>(operands.q.sizes[kLength] * call.group, tiling.block_m);
    call.launch(destination);
  };
  launch_configured(problem_of(call, operands, target), executor, std::cref(launch));
}

}  // namespace tlt::jit
