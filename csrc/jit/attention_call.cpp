#include "jit/attention_call.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <utility>

#include "jit/configurations.h"
#include "jit/tensor_class.h"
#include "support/arithmetic.h"
#include "support/embedded.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

enum Dimension : int8_t { kBatch, kHeads, kLength, kColumns };

constexpr int64_t kStatistics = 4;       // For each query, in the backward.
constexpr int64_t kStatisticsRows = 32;  // That one block of the backward's first kernel takes.
constexpr int kMostSplits = 64;
constexpr int kDropoutLevels = 65536;
constexpr double kLargestWeight = 256;  // Before a row's shift must follow its largest score.

/// Stretches the dimensions of size 1, with a stride of zero.
TensorArgument broadcast(TensorArgument tensor, const std::array<int64_t, 4>& sizes) {
  for (int dimension = 0; dimension < 4; ++dimension) {
    if (tensor.sizes[dimension] == 1 && sizes[dimension] != 1) tensor.strides[dimension] = 0;
    tensor.sizes[dimension] = sizes[dimension];
  }
  return tensor;
}

/// A mask's strides follow the lengths, so its class says only which way it is contiguous.
TensorClass classify_mask(TensorArgument& mask) {
  return {.unit_dimension = classify(mask).unit_dimension};
}

/// Dropout and an upper-left diagonal depend on which row is which.
bool suits_heads_as_rows(const AttentionOperands& operands) {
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
  for (auto* tensor : {&operands.mask, &operands.alibi_slopes, &operands.sinks}) {
    if (*tensor) regroup(**tensor);
  }
  operands.causal = false;  // The last query sees every key.
  return operands;
}

/// Builds the calls of one attention, forward or backward.
class AttentionCalls {
 public:
  AttentionCalls(const Program& program, const AttentionOperands& operands, Executor& executor,
                 bool heads_as_rows = false)
      : call(program), operands_(operands), executor_(executor) {
    const TensorArgument& q = operands.q;
    problem = {.operation = Operation::Attention,
               .dtype = q.dtype,
               .batch = q.sizes[kBatch] * q.sizes[kHeads],
               .m = q.sizes[kLength],
               .n = operands.v.sizes[kColumns],
               .k = q.sizes[kColumns],
               .causal = operands.causal || (operands.window && !heads_as_rows),
               .elaborate = operands.mask || operands.dropout > 0 || operands.softcap > 0 ||
                            operands.alibi_slopes};
    if (const auto& packed = operands.packed) {
      const int64_t sequences = std::max<int64_t>(packed->sequences(), 1);
      problem.batch *= sequences;
      problem.m = std::clamp(packed->longest_query, ceil_div(problem.m, sequences), problem.m);
    }
    for (const TensorArgument& input : {q, operands.k, operands.v}) add_input(input);

    TensorArgument mask = operands.mask ? broadcast(*operands.mask, scores_shape())
                                        : TensorArgument{.dtype = DType::Bool};
    const TensorClass mask_class = operands.mask ? classify_mask(mask) : TensorClass{};
    call.add_tensor(mask, mask_class);
    call.add_tensor(operands.seed.value_or(TensorArgument{.dtype = DType::Int64, .rank = 1}), {});

    const auto scale = static_cast<float>(operands.scale);  // As the kernel will see it.
    const double dropout = operands.dropout;
    call.add_scalar({.real = scale});
    const int64_t tokens = heads_as_rows ? 1 : q.sizes[kLength];
    call.add_scalar({.integer = operands.lower_right ? operands.k.sizes[kLength] - tokens : 0});
    call.add_scalar({.integer = std::llround(dropout * kDropoutLevels)});
    call.add_scalar({.real = dropout < 1 ? 1 / (1 - dropout) : 0});
    call.bind("dtype", q.dtype);
    call.bind("mask_dtype", mask.dtype);
    call.bind("causal", operands.causal);
    call.bind("has_mask", operands.mask.has_value());
    call.bind("has_dropout", dropout > 0);
    const bool late_scale =
        scale > 0 && mask.dtype == DType::Bool && operands.softcap == 0 && !operands.alibi_slopes;
    call.bind("late_scale", late_scale);
    score_unit = late_scale ? scale : 1;
    call.bind("fuses_shift",
              is_half(q.dtype) && executor.device().target->platform != Platform::Cpu);
    call.bind("head_size", problem.k);
    call.bind("value_size", problem.n);

    call.bind("has_window", operands.window.has_value());
    call.bind("has_softcap", operands.softcap > 0);
    call.bind("has_alibi", operands.alibi_slopes.has_value());
    call.bind("rows_are_heads", heads_as_rows && (operands.window || operands.alibi_slopes ||
                                                  operands.sinks || operands.cache));
    call.bind("is_packed", operands.packed.has_value());
    call.bind("lower_right", operands.packed && operands.lower_right);
    call.bind("is_cached", operands.cache.has_value());
    call.bind("page_size", operands.pages ? operands.k.sizes[kLength] : 1);
  }

  /// Whether the call needs the arguments that follow those of plain attention.
  [[nodiscard]] bool has_options() const {
    return operands_.window || operands_.softcap > 0 || operands_.alibi_slopes || operands_.sinks ||
           operands_.packed || operands_.cache;
  }

  void add_score_options() {
    const Window window = operands_.window.value_or(Window{});
    call.add_scalar({.integer = window.left});
    call.add_scalar({.integer = window.right});
    call.add_scalar({.real = operands_.softcap});
    call.add_tensor(or_empty(operands_.alibi_slopes), {});
  }

  /// Lengths change from call to call, so whether one is a multiple of a vector stays out of the
  /// key.
  void add_input(TensorArgument tensor) {
    TensorClass tensor_class = classify(tensor);
    if (tensor_class.unit_dimension == kLength) tensor_class.whole_vectors = false;
    problem.aligned &= is_vectorizable(tensor_class);
    call.add_tensor(tensor, tensor_class);
  }

  void add_result(TensorArgument tensor) {
    const TensorClass tensor_class = classify_row_major(tensor);
    call.add_tensor(tensor, tensor_class);
  }

  void add_row_values() {
    for (const TensorArgument& rows : {operands_.maxima, operands_.sums})
      call.add_tensor(rows, {.unit_dimension = kLength});
  }

  Configuration bind_tiling() {
    Configuration tiling = choose_configuration(problem, executor_.device());
    if (operands_.packed || operands_.cache) tiling.cluster_x = 1;
    // A run of neighbouring tiles would give one die the longest sequences.
    if (operands_.packed) tiling.xcd_order = 0;
    if (operands_.splits > 0 && tiling.splits > 1)
      tiling.splits = static_cast<int>(std::min<int64_t>(operands_.splits, kMostSplits));
    call.bind(tiling);
    call.bind("block_v", tiling.block_v);
    return tiling;
  }

  /// Adds the route of blocks that own `owned` rows of the scores (columns, if `transposed`) and
  /// take `walked` of the others a step. Without a mask, or if it is not `wanted`, it is absent.
  void add_route(int owned, int walked, bool transposed, bool wanted = true) {
    if (!operands_.mask || !wanted) return call.add_tensor({.dtype = DType::Int32}, {});
    TensorArgument mask = *operands_.mask;
    std::array<int64_t, 4> shape = scores_shape();
    if (transposed) {
      std::swap(mask.sizes[kLength], mask.sizes[kColumns]);
      std::swap(mask.strides[kLength], mask.strides[kColumns]);
      std::swap(shape[kLength], shape[kColumns]);
    }
    // Blocks and tiles that see the same entries share one look at them.
    for (int dimension = 0; dimension < 4; ++dimension) {
      if (mask.strides[dimension] == 0)
        mask.sizes[dimension] = std::min<int64_t>(mask.sizes[dimension], 1);
    }
    std::array<int64_t, 4> sizes{mask.sizes[kBatch], mask.sizes[kHeads],
                                 ceil_div(mask.sizes[kLength], owned),
                                 ceil_div(mask.sizes[kColumns], walked)};
    const TensorArgument kinds = executor_.workspace(DType::Int32, sizes);
    const int64_t tiles = ceil_div(shape[kColumns], walked);
    sizes[kColumns] = tiles + 1;
    const TensorArgument route = executor_.workspace(DType::Int32, sizes);

    static const Program program{"plan_mask", embedded_program("plan_mask.tile")};
    Call plan(program);
    const TensorClass mask_class = classify_mask(mask);
    plan.add_tensor(mask, mask_class);
    plan.add_tensor(kinds, {});
    plan.add_tensor(route, {});
    plan.bind("mask_dtype", mask.dtype);
    plan.bind("block_m", owned);
    plan.bind("block_n", walked);
    executor_.launch(plan);
    call.add_tensor(broadcast(route, {shape[kBatch], shape[kHeads], ceil_div(shape[kLength], owned),
                                      tiles + 1}),
                    {.unit_dimension = kColumns});
  }

  Call call;
  Problem problem;
  double score_unit = 1;  ///< What the kernel's scores still lack of their scale.

 private:
  [[nodiscard]] std::array<int64_t, 4> scores_shape() const {
    const auto& sizes = operands_.q.sizes;
    return {sizes[kBatch], sizes[kHeads], sizes[kLength], operands_.k.sizes[kLength]};
  }

  const AttentionOperands& operands_;
  Executor& executor_;
};

void add_split_workspaces(AttentionCalls& calls, const TensorArgument& out, int splits,
                          Executor& executor) {
  std::array<int64_t, 4> sizes{out.sizes[kBatch] * out.sizes[kHeads], splits, out.sizes[kLength],
                               out.sizes[kColumns]};
  calls.add_result(executor.workspace(DType::Float32, sizes, Rows::Aligned));
  sizes[kColumns] = 1;
  for (int statistic = 0; statistic < 2; ++statistic) {
    TensorArgument rows = executor.workspace(DType::Float32, sizes);
    rows.rank = 3;
    calls.call.add_tensor(rows, {.unit_dimension = kLength});
  }
}

/// The forward's arguments that say where each sequence lies.
void add_sequences(Call& call, const AttentionOperands& operands, int tile_rows,
                   Executor& executor) {
  std::optional<TensorArgument> plan;
  if (operands.packed) {
    const auto& sizes = operands.k.sizes;
    const int64_t keys = operands.pages ? kMaxSize : sizes[kLength];
    const int64_t reach = operands.window.value_or(Window{}).left;
    const PagedKeys paged = operands.pages
                                ? PagedKeys{*operands.pages, sizes[kLength], sizes[kBatch], reach}
                                : PagedKeys{};
    plan = TilePlanner(*operands.packed, operands.q.sizes[kLength], keys, executor, paged)
               .plan(TilePlanner::Side::Queries, tile_rows);
  }
  const CacheUse cache = operands.cache.value_or(CacheUse{});
  for (const auto& tensor : {plan, operands.pages, cache.lengths, cache.items, cache.pads})
    call.add_tensor(or_empty(tensor), {});
  call.add_scalar({.integer = cache.appended});
}

void launch_forward(const AttentionOperands& operands, bool heads_as_rows, Executor& executor) {
  static const Program program{"flash_attn", embedded_program("flash_attn.tile")};
  AttentionCalls calls(program, operands, executor, heads_as_rows);
  Call& call = calls.call;
  calls.add_result(operands.out);
  calls.add_row_values();
  const Configuration tiling = calls.bind_tiling();
  calls.add_route(tiling.block_m, tiling.block_n, false);

  call.add_scalar({.real = std::min<double>(std::log(kLargestWeight) / calls.score_unit, FLT_MAX)});
  call.bind("is_split", tiling.splits > 1);
  call.bind("checks_cache", operands.cache && !operands.cache->is_checked);
  call.bind("has_sinks", operands.sinks.has_value());
  call.bind("sink_dtype", operands.sinks ? operands.sinks->dtype : DType::Float32);
  call.bind("piece_rows", std::gcd(operands.pages ? operands.k.sizes[kLength] : 0, tiling.block_n));
  if (tiling.splits > 1) add_split_workspaces(calls, operands.out, tiling.splits, executor);
  if (calls.has_options()) {
    for (int absent = tiling.splits > 1 ? 0 : 3; absent > 0; --absent) call.add_tensor({}, {});
    calls.add_score_options();
    call.add_tensor(or_empty(operands.sinks), {});
    add_sequences(call, operands, tiling.block_m, executor);
  }
  executor.launch(call);
}

/// The backward's statistics and its sum of dQ. See `workspace_start` in its program.
void add_backward_workspaces(AttentionCalls& calls, const AttentionOperands& operands, bool sums_dq,
                             int64_t overhang, Executor& executor) {
  const auto& sizes = operands.q.sizes;
  const int64_t gaps = operands.packed ? operands.packed->planned_sequences() : 0;
  const int64_t length = sizes[kLength] + gaps * (overhang + 2 * kStatisticsRows);
  require(length <= kMaxSize, "flash_attn_backward: the batch has ", gaps - 2,
          " sequences, which is too many. Split the call.");
  const TensorArgument statistics = executor.workspace(
      DType::Float32, {sizes[kBatch], sizes[kHeads], kStatistics, length}, Rows::Aligned);
  const bool short_strides = statistics.strides[kLength] < TensorClass::kShortStrideBytes / 4;
  calls.call.add_tensor(
      statistics, {.unit_dimension = kColumns, .aligned = true, .short_strides = short_strides});
  if (!sums_dq) return calls.call.add_tensor({}, {});
  calls.add_result(executor.workspace(
      DType::Float32, {sizes[kBatch], sizes[kHeads], length, sizes[kColumns]}, Rows::Aligned));
}

}  // namespace

void attention_forward(const AttentionOperands& operands, Executor& executor) {
  if (suits_heads_as_rows(operands))
    return launch_forward(with_heads_as_rows(operands), true, executor);
  launch_forward(operands, false, executor);
}

void attention_backward(const AttentionOperands& operands, AttentionGradients gradients,
                        Executor& executor) {
  static const Program program{"flash_attn_backward", embedded_program("flash_attn_backward.tile")};
  AttentionCalls calls(program, operands, executor);
  Call& call = calls.call;
  calls.problem.operation = Operation::AttentionBackward;
  TensorArgument out = operands.out;
  const TensorClass out_class = classify(out);
  call.add_tensor(out, out_class.unit_dimension == kColumns ? out_class : TensorClass{});
  calls.add_row_values();
  calls.add_input(gradients.d_out);
  for (const TensorArgument& result : {gradients.dq, gradients.dk, gradients.dv})
    calls.add_result(result);

  const TensorArgument d_mask = gradients.d_mask.value_or(TensorArgument{});
  call.add_tensor(d_mask, {});
  call.bind("mask_grad", gradients.d_mask.has_value());
  call.bind("one_mask_row", d_mask.sizes[kLength] == 1);

  // On the CPU, atomic adds cost more than the two gemms that they save.
  const bool sums_dq =
      !gradients.deterministic && executor.device().target->platform != Platform::Cpu;
  call.bind("sums_dq", sums_dq);
  const Configuration tiling = calls.bind_tiling();
  const int64_t overhang = sums_dq ? tiling.block_m : std::max(tiling.block_m, tiling.block_n);
  add_backward_workspaces(calls, operands, sums_dq, overhang, executor);
  calls.add_route(tiling.block_n, tiling.block_m, true);
  calls.add_route(tiling.block_n, tiling.block_m, false, !sums_dq);

  call.bind("has_d_sums", gradients.d_sums.has_value());
  call.add_tensor(or_empty(gradients.d_sums), {});
  if (calls.has_options()) calls.add_score_options();
  if (operands.packed) {
    using enum TilePlanner::Side;
    TilePlanner planner(*operands.packed, operands.q.sizes[kLength], operands.k.sizes[kLength],
                        executor);
    call.add_tensor(planner.plan(Queries, kStatisticsRows, overhang), {});
    call.add_tensor(planner.plan(Keys, tiling.block_n), {});
    if (!sums_dq) call.add_tensor(planner.plan(Queries, tiling.block_n), {});
    call.add_scalar({.integer = overhang});
  }
  executor.launch(call);
}

}  // namespace tlt::jit
