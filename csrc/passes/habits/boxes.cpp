#include "passes/habits/boxes.h"

#include <algorithm>

#include "analysis/ahead.h"
#include "ir/visit.h"

namespace tlt {

Expr unwrapped(const Expr& position, const Expr& index, int64_t extent) {
  return rewrite(position, [&](const Expr& expr) {
    if (expr->op != Op::Modulo || expr->type != DType::Int32 || expr.operand(1).constant() < 1)
      return expr;
    const Expr start = expr.operand(0) - index;
    bool cancels = true;
    walk(start, [&](const Expr& part) { cancels &= part != index; });
    return cancels && start.is_multiple_of(extent) && expr.operand(1).is_multiple_of(extent)
               ? start % expr.operand(1) + index
               : expr;
  });
}

std::optional<Box> box_of(const ElementAccess& access, const Parallel& loop, const Kernel& kernel) {
  const Buffer& buffer = kernel.buffer(access.buffer);
  const Names varying = declared_names({{loop}});
  Box box{{access.buffer, {}}, {}};
  for (int i = 0; i < buffer.rank(); ++i) {
    Range range{access.indices[i]};
    for (const Index& index : loop.indices) {
      const Expr variable = index.variable();
      if (index.extent.is(1)) range.start = substitute(range.start, {{index.name, 0}});
      if (range.extent || !mentions(range.start, {index.name})) continue;
      if (std::ranges::count(box.within, variable) > 0) return std::nullopt;
      range = {unwrapped(range.start, variable, index.extent->integer) - variable, index.extent};
      box.within.push_back(variable);
    }
    const Expr end = range.start + (range.extent ? range.extent : 1);
    const bool is_inside = at_most(0, range.start).is(1) && at_most(end, buffer.sizes[i]).is(1);
    if (mentions(range.start, varying) || !may_run_ahead(range.start, kernel) ||
        (buffer.space != Space::Global && !is_inside))
      return std::nullopt;
    box.region.ranges.push_back(range);
  }
  return box.within.empty() ? std::nullopt : std::optional(box);
}

}  // namespace tlt
