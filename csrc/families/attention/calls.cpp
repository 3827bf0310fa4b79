#include "families/attention/calls.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "families/attention/arguments.h"
#include "families/attention/captured.h"
#include "families/attention/dq.h"
#include "families/attention/packed.h"
#include "families/attention/routes.h"
#include "families/attention/serving.h"
#include "families/attention/splits.h"
#include "families/attention/tuning.h"
#include "families/running_softmax.h"
#include "jit/spills.h"
#include "jit/tensor_class.h"
#include "jit/warming.h"
#include "kernels/attention.h"
#include "kernels/attention_backward.h"
#include "kernels/scores.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

constexpr int kDropoutLevels = 65536;

constexpr int64_t kManyQueries = 1024;
constexpr int kBriefPiece = 32;  // Rows.

/// The backward's small tiles load more, and pay where large ones would be half empty or, under
/// dropout, are narrow anyway. Those of wider heads cannot add to dQ, so they need fewer keys.
bool has_few_keys(const AttentionOperands& operands, const Problem& problem, bool backward) {
  const int64_t keys = usual_keys(operands);
  if (!backward) return keys <= (operands.causal ? 384 : 192);
  if (!problem.elaborate && keys <= 512 && mean_keys(operands, problem) <= 384) return true;
  if (std::max(problem.k, problem.n) > 64) return false;
  return keys <= (operands.causal ? 256 : operands.packed || operands.dropout > 0 ? 576 : 64);
}

/// Dropout, an upper-left diagonal and each head's own list of blocks depend on which row is which.
bool suits_heads_as_rows(const AttentionOperands& operands) {
  if (operands.lists() != nullptr && operands.lists()->counts.sizes[kHeads] > 1 &&
      operands.q.sizes[kHeads] > operands.k.sizes[kHeads])
    return false;
  return operands.q.sizes[kLength] == 1 && operands.dropout == 0 && !operands.packed &&
         (!operands.causal || operands.lower_right);
}

/// One query a head, as in decoding: the heads that share keys become the rows of one tile, which
/// then reads those keys once.
AttentionOperands with_heads_as_rows(AttentionOperands operands) {
  const int64_t kv_heads = operands.k.sizes[kHeads];
  const int64_t group = operands.q.sizes[kHeads] / kv_heads;
  const auto regroup = [&](TensorArgument& tensor) {
    if (group == 1 || tensor.sizes[kHeads] == 1) return;
    tensor.sizes[kHeads] = kv_heads;
    tensor.sizes[kLength] = group;
    tensor.strides[kLength] = std::exchange(tensor.strides[kHeads], tensor.strides[kHeads] * group);
  };
  for (TensorArgument* tensor : {&operands.q, &operands.out, &operands.maxima, &operands.sums})
    regroup(*tensor);
  for (auto* tensor : {&operands.mask, &operands.sinks}) {
    if (*tensor) regroup(**tensor);
  }
  for (Closure& option : operands.score_options) regroup(option.tensor);
  operands.causal = false;  // The last query sees every key.
  return operands;
}

/// A mask's strides follow the lengths, so its class says little. An aligned one has a second only
/// where that is worth a kernel: AMD's loop then starts wide loads early, and TMA brings its tiles.
std::array<TensorClass, 2> mask_classes(const Operand& mask, const Target& target) {
  const TensorClass any{.unit_dimension = mask.known.unit_dimension,
                        .short_strides = target.buffer_loads && mask.known.short_strides};
  const int64_t queries = mask.sizes[kLength];
  TensorClass aligned = any;
  aligned.whole_vectors = target.buffer_loads && queries >= kManyQueries && any.unit_dimension >= 0;
  aligned.aligned =
      aligned.whole_vectors || (target.tensor_copies && queries > kFewQueries &&
                                any.unit_dimension == kColumns && mask.strides[kLength] != 0);
  return {any, aligned};
}

/// Sets what the forward and the backward both take.
void fill(auto& call, const AttentionOperands& operands, const Device& device, bool heads_as_rows) {
  fill_common(call, operands, device);
  if (operands.mask) {
    call.mask = classified(broadcast(*operands.mask, operands.scores_shape()));
    const auto [any, aligned] = mask_classes(call.mask, *device.target);
    const TensorClass& own = call.mask.known;
    call.mask.known = own.aligned && (own.whole_vectors || !aligned.whole_vectors) ? aligned : any;
  }
  if (operands.flex != nullptr) call.captures = operands.flex->declared();
  if (operands.lists() != nullptr) call.keeps = {{&operands.flex->functions->keeps}};

  call.seed = operands.seed;
  call.has_dropout = operands.dropout > 0;
  call.drop_below = std::llround(operands.dropout * kDropoutLevels);
  call.kept_gain = operands.dropout < 1 ? 1 / (1 - operands.dropout) : 0;

  const int64_t tokens = heads_as_rows ? 1 : operands.q.sizes[kLength];
  call.diagonal = operands.lower_right ? operands.k.sizes[kLength] - tokens : 0;
  call.rows_are_heads =
      heads_as_rows && (operands.window || !operands.score_options.empty() || operands.sinks ||
                        operands.cache || operands.flex != nullptr);
  call.lower_right = operands.packed && operands.lower_right;
}

/// Small tiles pay only if each processor gets several. Decoding must not change its kernel as its
/// cache grows. It is brief if it needs no splits, since long caches of that many go to `serve`.
bool may_be_brief(const Problem& problem, const AttentionOperands& operands, const Device& device) {
  constexpr int64_t kFewestRows = 256;  // For each processor.
  if (!device.target->warpgroup_gemm || !problem.is_plain()) return false;
  if (operands.cache)
    return problem.m <= kFewQueries && operands.splits == 0 &&
           2 * problem.batch > device.processors;
  return problem.m > kFewQueries &&
         problem.batch * round_up(problem.m, 64) >= kFewestRows * device.processors;
}

/// Of a call that has been filled. Only the backward has a `d_out`.
Problem problem_of(const auto& call, const AttentionOperands& operands, const Device& device,
                   bool has_diagonal, const Operand* d_out = nullptr) {
  const Target& target = *device.target;
  const TensorArgument& q = operands.q;
  Problem problem{.program = &tunable_attention(d_out != nullptr),
                  .dtype = q.dtype,
                  .batch = q.sizes[kBatch] * q.sizes[kHeads],
                  .m = q.sizes[kLength],
                  .n = operands.v.sizes[kColumns],
                  .k = q.sizes[kColumns],
                  .aligned = d_out == nullptr || is_vectorizable(d_out->known),
                  .variant = has_diagonal,
                  .elaborate = operands.mask || call.has_dropout || !call.change_score.empty()};
  if (operands.flex != nullptr)
    problem.function_parts = static_cast<int>(operands.flex->functions->score_parts);
  if (operands.lists() != nullptr) {
    problem.variant |= problem.m > kFewQueries;  // Its blocks differ in work, as causal ones do.
    // AMD's widest tile has not two registers to spare for a route.
    problem.elaborate |= operands.flex->functions->mask_loads || suits_bits(operands, target) ||
                         target.platform == Platform::Hip;
  }
  for (const Operand* input : {&call.q, &call.k, &call.v})
    problem.aligned &= is_vectorizable(input->known);
  if (const auto& packed = operands.packed) {
    const int64_t sequences = std::max<int64_t>(packed->sequences(), 1);
    problem.batch *= sequences;
    problem.m = std::clamp(packed->longest_query, ceil_div(problem.m, sequences), problem.m);
  }
  problem.is_brief = may_be_brief(problem, operands, device) &&
                     (operands.cache || has_few_keys(operands, problem, d_out != nullptr));
  return problem;
}

/// Gives the call its tiles, and returns them as its operands have changed them.
Configuration configure(auto& call, const TiledCall& tiled, int splits) {
  const AttentionOperands& operands = tiled.operands;
  Configuration tiling = tiled.tiling;
  if (operands.splits > 0 && splits > 1)
    splits = static_cast<int>(std::min<int64_t>(operands.splits, kMostSplits));
  call.is_split = splits > 1;
  call.splits = splits;
  if (operands.packed || operands.cache || call.is_split) tiling.cluster_x = 1;
  // A run of neighbouring tiles would give one die the longest sequences.
  if (operands.packed) tiling.xcd_order = 0;
  call.configure(tiling);
  call.block_k = tiling.block_k;
  call.block_v = tiling.block_v;
  return tiling;
}

void plan_and_launch(kernels::attention::FlashAttn& call, const TiledCall& tiled,
                     Splitting splitting, Executor& executor) {
  const AttentionOperands& operands = tiled.operands;
  const KeySplits splits = key_splits(tiled, splitting);
  const Configuration tiling = configure(call, tiled, splits.count);
  call.most_splits = !call.is_split ? 0 : operands.splits > 0 ? kMostSplits : splits.most;
  const Planner planner(operands, call.rows_are_heads, executor);
  const bool is_ordered = tiled.device.target->platform != Platform::Cpu && tiled.problem.variant &&
                          !call.rows_are_heads;
  const Walk walk{tiling.block_m, tiling.block_n, false, is_ordered};
  const Route route = planner.route(walk);
  call.route = route.stops;
  call.order = route.order;
  call.key_bits = planner.bits(walk);
  planner.add_kinds(call, {walk});
  call.slack = slack_of(call);
  if (operands.flex != nullptr && operands.flex->has_exact_maxima) call.slack = 0;
  call.ends_flush = call.causal && tiled.device.target->warpgroup_gemm &&
                    tiling.block_m > tiling.block_n && !call.is_split && !operands.packed &&
                    !route.stops.is_given();
  call.planes = operands.q.sizes[kBatch] * operands.q.sizes[kHeads];

  call.whole_steps = whole_steps(operands, tiling);
  call.piece_rows = std::gcd(operands.pages ? operands.k.sizes[kLength] : 0, tiling.block_n);
  // Pieces past a sequence's end are not loaded. More pieces need more producers on a processor.
  if (operands.pages && tiled.problem.is_brief && tiled.problem.batch > 2 * tiled.device.processors)
    call.piece_rows = std::gcd(call.piece_rows, kBriefPiece);
  if (operands.packed) {
    const Operand bounds = bound_sequences(operands, executor);
    call.plan = plan_tiles(operands, bounds, Side::Queries, tiling.block_m, 0, executor);
  }
  call.launch(executor);
}

void plan_and_launch(kernels::attention_backward::FlashAttnBackward& call, const TiledCall& tiled,
                     Splitting splitting, Executor& executor, const AttentionGradients& gradients,
                     int64_t keys) {
  using kernels::attention_backward::kRows, kernels::attention_backward::kStatistics;
  const AttentionOperands& operands = tiled.operands;
  const Target& target = *tiled.device.target;
  const Passes passes = passes_of(tiled.tiling, tiled.problem, target);
  const Dq way = way_to_dq(tiled, passes, gradients.deterministic, keys);
  call.sums_dq = way != Dq::Recomputed;
  call.orders_dq = way == Dq::Ordered;
  call.shares_weights = passes.shares_weights;
  call.has_value_kernel = passes.has_value_kernel;
  // A packed tile's additions could not stop at its sequence's end.
  const bool may_add_parts = way == Dq::Added && !operands.packed;
  const QuerySplits splits = query_splits(tiled, may_add_parts, splitting);
  const Configuration tiling = configure(call, tiled, splits.heads * splits.steps);
  call.head_splits = splits.heads;
  call.step_splits = splits.steps;
  call.adds_parts = may_add_parts && call.is_split;
  if (call.adds_parts) call.splits = 1;
  if (call.d_mask.is_given()) call.mask_splits = mask_splits(tiled, call.d_mask);
  const Planner planner(operands, false, executor);
  const bool is_ordered = target.platform != Platform::Cpu;
  const Walk over_queries{tiling.block_n, tiling.block_m, true, is_ordered};
  const Walk over_keys{tiling.block_n, tiling.block_m};
  const Route route = planner.route(over_queries);
  call.query_route = route.stops;
  call.order = route.order;
  call.value_rows = route.stops.is_given() ? tiling.block_m : passes.value_rows;
  if (!call.sums_dq) call.key_route = planner.route(over_keys).stops;
  call.query_bits = planner.bits(over_queries);
  call.key_bits = call.sums_dq ? Operand{} : planner.bits(over_keys);
  planner.add_kinds(call, {over_queries, call.sums_dq ? over_queries : over_keys});

  int64_t rows = operands.q.sizes[kLength];
  if (const auto& packed = operands.packed) {
    // See `workspace_start` in the program.
    call.overhang =
        std::max<int64_t>({tiling.block_m, call.value_rows, call.sums_dq ? 0 : tiling.block_n});
    rows += packed->planned_sequences() * (call.overhang + 2 * int64_t{kRows});
    require(rows <= kMaxSize, "flash_attn_backward: the batch has ", packed->sequences(),
            " sequences, which is too many. Split the call.");
    const Operand bounds = bound_sequences(operands, executor);
    call.row_plan = plan_tiles(operands, bounds, Side::Queries, kRows, call.overhang, executor);
    call.key_plan = plan_tiles(operands, bounds, Side::Keys, tiling.block_n, 0, executor);
    if (!call.sums_dq)
      call.query_plan = plan_tiles(operands, bounds, Side::Queries, tiling.block_n, 0, executor);
  }
  call.statistics = executor.workspace(
      DType::Float32, {operands.q.sizes[kBatch], operands.q.sizes[kHeads], kStatistics, rows},
      Rows::Aligned);
  call.launch(executor);
  add_captured_gradients(call, operands, gradients, planner, executor);
}

void launch(auto& call, const AttentionOperands& operands, Problem problem, Executor& executor,
            const auto&... more) {
  const auto launch_with = [&](Splitting splitting) {
    const auto configured = [&](const Configuration& chosen, Executor& destination) {
      plan_and_launch(call, {operands, problem, chosen, executor.device()}, splitting, destination,
                      more...);
    };
    launch_configured(problem, executor, std::cref(configured));
  };
  launch_with(Splitting::AsNeeded);
  if (!fills_bundle(executor.device())) return;
  // A bundle must serve any number of keys.
  for (const TensorClass& mask_class : mask_classes(call.mask, *executor.device().target)) {
    if (operands.mask) call.mask.known = mask_class;
    for (const bool is_brief : {may_be_brief(problem, operands, executor.device()), false}) {
      problem.is_brief = is_brief;
      launch_with(Splitting::Never);
      launch_with(Splitting::IfEverNeeded);
    }
  }
}

void launch_forward(const AttentionOperands& operands, bool heads_as_rows, Executor& executor) {
  kernels::attention::FlashAttn call{.out = classified_row_major(operands.out),
                                     .sinks = operands.sinks};
  fill_cache(call, operands);
  fill(call, operands, executor.device(), heads_as_rows);
  const bool has_diagonal = operands.causal || (operands.window && !heads_as_rows);
  launch(call, operands, problem_of(call, operands, executor.device(), has_diagonal), executor);
}

}  // namespace

int64_t usual_keys(const AttentionOperands& operands) {
  if (!operands.packed || operands.pages) return operands.capacity();
  return ceil_div(operands.k.sizes[kLength], std::max<int64_t>(operands.packed->sequences(), 1));
}

void attention_forward(const AttentionOperands& operands, Executor& executor) {
  const Device& device = executor.device();
  // A bundle must serve a cache of any capacity.
  const auto [least, most] = fills_bundle(device)
                                 ? std::pair(int64_t{0}, kLongestSequence)
                                 : std::pair(operands.capacity(), operands.capacity());
  if (suits_serving(operands, device, most)) serve(operands, executor);
  if (suits_serving(operands, device, least)) return;
  check_captured(operands, executor);
  if (suits_heads_as_rows(operands))
    return launch_forward(with_heads_as_rows(operands), true, executor);
  launch_forward(operands, false, executor);
}

void attention_backward(const AttentionOperands& operands, const AttentionGradients& gradients,
                        Executor& executor) {
  using namespace kernels::attention_backward;
  const Device& device = executor.device();
  FlashAttnBackward call{.out = classified(operands.out),
                         .d_out = classified_input(gradients.d_out),
                         .dq = classified_row_major(gradients.dq),
                         .dk = classified_row_major(gradients.dk),
                         .dv = classified_row_major(gradients.dv),
                         .d_mask = gradients.d_mask,
                         .d_sums = gradients.d_sums};
  call.one_mask_row = gradients.d_mask && gradients.d_mask->sizes[kLength] == 1;
  call.one_mask_column = gradients.d_mask && gradients.d_mask->sizes[kColumns] == 1;
  // Only AMD's loop gains enough to be worth a kernel of its own.
  call.is_ungrouped = device.target->platform == Platform::Hip &&
                      operands.q.sizes[kHeads] == operands.k.sizes[kHeads];
  call.guards_slopes = operands.flex != nullptr && operands.flex->functions->has_slope;
  if (call.out.known.unit_dimension != kColumns) call.out.known = {};
  fill(call, operands, device, false);
  const bool has_diagonal = operands.causal || operands.window;
  Problem problem = problem_of(call, operands, device, has_diagonal, &call.d_out);
  // A tile of 96 keys would straddle a BlockMask's blocks, and does not suit dQ's own kernel.
  problem.is_upright = operands.lists() != nullptr || (operands.mask && gradients.deterministic);
  launch(call, operands, problem, executor, gradients, mean_keys(operands, problem));
  if (!fills_bundle(device)) return;
  for (const int64_t keys : {int64_t{0}, kLongestSequence})  // A bundle must serve any number.
    launch(call, operands, problem, executor, gradients, keys);
}

}  // namespace tlt::jit
