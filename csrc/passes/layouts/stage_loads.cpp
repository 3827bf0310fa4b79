#include <optional>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "passes/layouts/passes.h"

namespace tlt {
namespace {

/// The box that a load covers, if it steps once through each of the loop's indices, in order.
std::optional<Region> box_of(const Expr& element, const Parallel& loop, const Kernel& kernel) {
  const Names indices = declared_names({{loop}});
  Region box{element->name, {}};
  auto next = loop.indices.begin();
  for (const Expr& position : element->operands) {
    Range range{position};
    if (next != loop.indices.end() && names_in(position).contains(next->name)) {
      range = {position - next->variable(), next->extent};
      ++next;
    }
    if (mentions(range.start, indices) || !is_stable(range.start, kernel)) return std::nullopt;
    box.ranges.push_back(range);
  }
  return next == loop.indices.end() ? std::optional(box) : std::nullopt;
}

Block staged(Stmt stmt, Kernel& kernel) {
  const Store* store = sole_store(stmt);
  if (store == nullptr || kernel.buffer(store->buffer).space != Space::Fragment)
    return {std::move(stmt)};
  Parallel& loop = *stmt.as<Parallel>();
  Exprs indices;
  for (const Index& index : loop.indices) indices.push_back(index.variable());

  Block block;
  loop.body[0].as<Store>()->value = rewrite(store->value, [&](const Expr& expr) {
    if (expr->op != Op::Load || kernel.buffer(expr->name).space != Space::Global) return expr;
    const std::optional<Region> box = box_of(expr, loop, kernel);
    if (!box) return expr;
    const Buffer& fragment =
        kernel.add_buffer(expr->name + "_staged", Space::Fragment, expr->type, loop.shape());
    block.push_back({Copy{*box, fragment.whole()}});
    return load(fragment.name, expr->type, indices);
  });
  block.push_back(std::move(stmt));
  return block;
}

}  // namespace

void stage_loads(Kernel& kernel, Context& /*context*/) {
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) { return staged(std::move(stmt), kernel); });
}

}  // namespace tlt
