#include <algorithm>

#include "analysis/dataflow.h"
#include "analysis/effects.h"
#include "ir/gathers.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"

namespace tlt {
namespace {

constexpr int64_t kLineBytes = 128;

/// The range along k of an operand's copy, if each step loads the box after the last one's.
Range* stepping_range(For& loop, const Region& operand, int k_dimension, const Kernel& kernel) {
  const Buffer& tile = kernel.buffer(operand.buffer);
  const auto fill = std::ranges::find_if(loop.body, [&](const Stmt& stmt) {
    const Copy* copy = kernel.copy_between(stmt, Space::Global, Space::Shared);
    return copy != nullptr && copy->target == operand && !is_gathered(copy->source);
  });
  if (fill == loop.body.end() || operand != tile.whole() || tile.layout ||
      count_uses(kernel.body, tile.name) != 2)
    return nullptr;
  Region& source = fill->as<Copy>()->source;
  Range& along = source.ranges[source.dimensions()[k_dimension]];
  const auto is_fixed = [&](const Range& range) {
    const Expr rest = &range == &along ? range.start - loop.variable() * range.extent : range.start;
    return !range.end && !mentions(rest, {loop.name}) && is_stable(rest, kernel);
  };
  return std::ranges::all_of(source.ranges, is_fixed) ? &along : nullptr;
}

bool merge_pairs(For& loop, Kernel& kernel, const Context& context) {
  auto* gemm = loop.body.size() == 3 ? loop.body.back().as<Gemm>() : nullptr;
  if (gemm == nullptr || gemm->clear || gemm->plan || loop.condition || !loop.start.is(0) ||
      !loop.end.is_multiple_of(2) || gemm->a.buffer == gemm->b.buffer ||
      kernel.space(gemm->c) != Space::Fragment ||
      kernel.dtype(gemm->c) != accumulator_for(kernel.dtype(gemm->a)))
    return false;
  const int64_t depth = 2 * gemm->k();
  const int64_t bytes = depth * size_in_bytes(kernel.dtype(gemm->a));
  const int64_t stages = loop.overlaps_steps() ? loop.stages->integer : 2;
  Range* of_a = stepping_range(loop, gemm->a, gemm->k_of_a(), kernel);
  Range* of_b = stepping_range(loop, gemm->b, gemm->k_of_b(), kernel);
  if (of_a == nullptr || of_b == nullptr || bytes > kLineBytes ||
      stages * bytes * (gemm->m() + gemm->n()) > context.shared_bytes() * 3 / 4)
    return false;

  const Expr step = loop.variable();
  loop.end = loop.end / 2;
  for (Range* range : {of_a, of_b})
    *range = {range->start - step * range->extent + loop.variable() * depth, depth};
  kernel.own_buffer(gemm->a.buffer).sizes[gemm->k_of_a()] = depth;
  kernel.own_buffer(gemm->b.buffer).sizes[gemm->k_of_b()] = depth;
  for (Region* tile :
       {&gemm->a, &gemm->b, &loop.body[0].as<Copy>()->target, &loop.body[1].as<Copy>()->target})
    *tile = kernel.buffer(tile->buffer).whole();
  return true;
}

}  // namespace

void merge_steps(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& stmt) {
    while (stmt.as<For>() != nullptr && merge_pairs(*stmt.as<For>(), kernel, context))
      context.note(stmt.location, "this loop's steps are merged, for a deeper k");
  });
}

}  // namespace tlt
