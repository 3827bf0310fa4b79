#include "passes/forms/find_gathers.h"

#include <algorithm>
#include <optional>

#include "analysis/ahead.h"
#include "analysis/effects.h"
#include "ir/gathers.h"

namespace tlt {
namespace {

/// A loop's one store, with its lets written out.
std::optional<Store> only_store(const Parallel& loop) {
  Substitution values;
  for (const Stmt& stmt : loop.body) {
    if (const auto* let = stmt.as<Let>()) {
      values[let->name] = substitute(let->value, values);
    } else if (&stmt == &loop.body.back() && stmt.as<Store>() != nullptr) {
      return *substitute({stmt}, values)[0].as<Store>();
    } else {
      break;
    }
  }
  return std::nullopt;
}

/// The rows that a load reads, if it steps through `column` in one of its indices.
std::optional<Region> rows_of(const Expr& element, const Index& row, const Index& column,
                              const Kernel& kernel) {
  Region region{element->name, {}};
  std::vector<std::string> spanned;
  for (const Expr& index : element->operands) {
    Range range{index};
    if (mentions(index, {column.name})) {
      range = {index - column.variable(), column.extent};
      spanned.push_back(column.name);
      if (mentions(range.start, {row.name, column.name})) return std::nullopt;
    } else if (mentions(index, {row.name}) && spanned.empty()) {
      range = {index - row.variable(), row.extent};
      spanned.push_back(row.name);
    }
    if (!may_run_ahead(index, kernel)) return std::nullopt;
    range.start = substitute(range.start, {{row.name, tile_row()}});
    region.ranges.push_back(range);
  }
  const bool fits = spanned == std::vector{row.name, column.name} && is_gathered(region);
  return fits ? std::optional(region) : std::nullopt;
}

std::optional<Copy> gather_of(const Parallel& loop, const Kernel& kernel) {
  const std::optional<Store> store = only_store(loop);
  if (!store || store->atomic || loop.layout || loop.indices.size() != 2) return std::nullopt;
  const Buffer& tile = kernel.buffer(store->buffer);
  const Index& row = loop.indices[0];
  const Index& column = loop.indices[1];
  const Expr& element = store->value->op == Op::Cast ? store->value.operand(0) : store->value;
  if ((tile.space != Space::Shared && tile.space != Space::Fragment) ||
      store->indices != Exprs{row.variable(), column.variable()} || tile.shape() != loop.shape() ||
      std::ranges::min(loop.shape()) < 2 || element->op != Op::Load || !is_stable(element, kernel))
    return std::nullopt;
  const std::optional<Region> source = rows_of(element, row, column, kernel);
  return source ? std::optional(Copy{*source, tile.whole()}) : std::nullopt;
}

}  // namespace

void find_gathers(Kernel& kernel, Context& context) {
  replace_all<Parallel>(kernel.body, [&](const Stmt& stmt) -> Block {
    const std::optional<Copy> gather = gather_of(*stmt.as<Parallel>(), kernel);
    if (!gather) return {stmt};
    context.note(stmt.location, "this loop gathers whole rows into `", gather->target.buffer, "`");
    return {{*gather}};
  });
}

}  // namespace tlt
