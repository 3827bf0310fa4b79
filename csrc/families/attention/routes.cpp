#include "families/attention/routes.h"

#include <utility>

#include "jit/tensor_class.h"
#include "kernels/block_lists.h"
#include "kernels/plan_mask.h"

namespace tlt::jit {
namespace {

int64_t bit_planes(const AttentionOperands& operands) {
  const bool differs =
      operands.flex->functions->mask_follows_item || operands.lists()->counts.sizes[kBatch] > 1;
  return differs ? operands.q.sizes[kBatch] : 1;
}

}  // namespace

bool suits_bits(const AttentionOperands& operands, const Target& target) {
  constexpr double kMostBytes = 1 << 28;
  if (operands.lists() == nullptr || target.platform == Platform::Cpu ||
      !operands.flex->functions->mask_suits_bits)
    return false;
  const auto scores = static_cast<double>(operands.q.sizes[kLength]) *
                      static_cast<double>(operands.k.sizes[kLength]);
  return static_cast<double>(bit_planes(operands)) * scores / 8 <= kMostBytes;
}

TensorArgument broadcast(TensorArgument tensor, std::span<const int64_t> sizes) {
  for (size_t dimension = 0; dimension < sizes.size(); ++dimension) {
    if (tensor.sizes[dimension] == 1 && sizes[dimension] != 1) tensor.strides[dimension] = 0;
    tensor.sizes[dimension] = sizes[dimension];
  }
  return tensor;
}

Planner::Planner(const AttentionOperands& operands, bool heads_as_rows, Executor& executor)
    : operands_(operands), heads_as_rows_(heads_as_rows), executor_(executor) {
  const BlockLists* lists = operands.lists();
  if (lists == nullptr) return;
  const auto& sizes = lists->counts.sizes;
  kinds_ = executor.workspace(DType::Int32, {sizes[kBatch], sizes[kHeads], sizes[kLength],
                                             ceil_div(operands.k.sizes[kLength], lists->columns)});
  kinds_.known = {.unit_dimension = kColumns};
  kernels::block_lists::FindKinds{.kinds = kinds_,
                                  .counts = lists->counts,
                                  .indices = lists->indices,
                                  .full_counts = lists->full_counts,
                                  .full_indices = lists->full_indices}
      .launch(executor);
}

Operand Planner::kinds() const {
  if (!kinds_.is_given()) return {};
  return {broadcast(kinds_, std::span(operands_.q.sizes).first(kLength)), kinds_.known};
}

bool Planner::nests(const Walk& walk) const {
  const BlockLists* lists = operands_.lists();
  if (lists == nullptr) return true;
  const auto [rows, columns] =
      walk.transposed ? std::pair(walk.walked, walk.owned) : std::pair(walk.owned, walk.walked);
  return (heads_as_rows_ || lists->rows % rows == 0) && lists->columns % columns == 0;
}

Operand Planner::bits(const Walk& walk) const {
  using namespace kernels::block_lists;
  const BlockLists* lists = operands_.lists();
  if (lists == nullptr || heads_as_rows_ || !nests(walk) || walk.walked % kWord != 0 ||
      walk.walked > kMostWords * kWord || !suits_bits(operands_, *executor_.device().target))
    return {};
  std::array<int64_t, 4> shape = operands_.scores_shape();
  if (walk.transposed) std::swap(shape[kLength], shape[kColumns]);
  const std::array items{bit_planes(operands_)};
  const Operand bits = executor_.workspace(
      DType::Int32, {items[0], ceil_div(shape[kColumns], kWord), shape[kLength]});
  FindBits{.kinds = broadcast(kinds_, items).transposed_if(walk.transposed),
           .bits = {bits, {.unit_dimension = 2}},
           .captures = operands_.flex->declared(),
           .keeps = {{&operands_.flex->functions->keeps}},
           .kind_rows = walk.transposed ? lists->columns : lists->rows,
           .kind_columns = walk.transposed ? lists->rows : lists->columns,
           .owned = walk.owned,
           .is_transposed = walk.transposed}
      .launch(executor_);
  return {broadcast(bits, std::span(shape).first(1)), {.unit_dimension = 2}};
}

Operand Planner::dense_route(TensorArgument mask, const Walk& walk, int64_t stops) const {
  // Blocks and tiles that see the same entries share one look at them.
  for (int dimension = 0; dimension < 4; ++dimension) {
    if (mask.strides[dimension] == 0)
      mask.sizes[dimension] = std::min<int64_t>(mask.sizes[dimension], 1);
  }
  const Operand route = executor_.workspace(
      DType::Int32,
      {mask.sizes[kBatch], mask.sizes[kHeads], ceil_div(mask.sizes[kLength], walk.owned), stops});
  Operand entries =
      classified(mask);  // Its strides follow the lengths, so they stay out of the key.
  entries.known = {.unit_dimension = entries.known.unit_dimension};
  kernels::plan_mask::PlanMask{.mask = entries,
                               .route = route,
                               .block_m = walk.owned,
                               .block_n = walk.walked,
                               .tiles = ceil_div(mask.sizes[kColumns], walk.walked)}
      .launch(executor_);
  return route;
}

Route Planner::route(const Walk& walk) const {
  std::array<int64_t, 4> shape = operands_.scores_shape();
  if (walk.transposed) std::swap(shape[kLength], shape[kColumns]);
  shape[kLength] = ceil_div(shape[kLength], walk.owned);
  shape[kColumns] = ceil_div(shape[kColumns], walk.walked) + 1;

  Route route;
  if (operands_.mask) {
    route.stops =
        dense_route(operands_.mask->transposed_if(walk.transposed), walk, shape[kColumns]);
  } else if (const BlockLists* lists = operands_.lists()) {
    const int64_t items = kinds_.sizes[kBatch];
    const int64_t heads = kinds_.sizes[kHeads];
    const int64_t blocks = heads_as_rows_ ? 1 : shape[kLength];
    route.stops = executor_.workspace(DType::Int32, {items, heads, blocks, shape[kColumns]});
    if (walk.is_ordered) route.order = executor_.workspace(DType::Int32, {items, heads, blocks});
    kernels::block_lists::PlanBlocks{.kinds = kinds_.transposed_if(walk.transposed),
                                     .route = route.stops,
                                     .order = route.order,
                                     .kind_rows = walk.transposed ? lists->columns : lists->rows,
                                     .kind_columns = walk.transposed ? lists->rows : lists->columns,
                                     .tile_rows = walk.owned,
                                     .tile_columns = walk.walked}
        .launch(executor_);
  }
  if (route.stops.is_given())
    route.stops = {broadcast(route.stops, shape), {.unit_dimension = kColumns}};
  if (route.order.is_given())
    route.order = {broadcast(route.order, std::span(shape).first(kColumns)),
                   {.unit_dimension = kLength}};
  return route;
}

}  // namespace tlt::jit
