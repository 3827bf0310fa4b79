#include "passes/forms/find_gathers.h"

#include <algorithm>
#include <optional>

#include "analysis/accesses.h"
#include "analysis/ahead.h"
#include "analysis/bounds.h"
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

/// The rows of a tensor that an access touches, if it steps through the loop's second index in one
/// of its own.
std::optional<Region> rows_of(const ElementAccess& access, const Parallel& loop,
                              const Kernel& kernel) {
  const Index& row = loop.indices[0];
  const Index& column = loop.indices[1];
  Region region{access.buffer, {}};
  std::vector<std::string> spanned;
  for (const Expr& index : access.indices) {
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
  const bool fits = kernel.space(region) == Space::Global &&
                    spanned == std::vector{row.name, column.name} && is_gathered(region);
  return fits ? std::optional(region) : std::nullopt;
}

/// The tile, or one slot of a shared one, if the loop goes through all of it in order.
std::optional<Region> tile_of(const ElementAccess& access, const Parallel& loop,
                              const Kernel& kernel) {
  const Buffer& tile = kernel.buffer(access.buffer);
  if (tile.space != Space::Shared && tile.space != Space::Fragment) return std::nullopt;
  Region region = tile.whole();
  if (tile.space == Space::Shared && tile.rank() == 3) {
    const Expr& slot = access.indices[0];
    if (mentions(slot, declared_names({{loop}})) || !may_run_ahead(slot, kernel) ||
        !in_range(tile, {slot, 0, 0}).is(1))
      return std::nullopt;
    region.ranges[0] = {slot};
  }
  const bool fits =
      region.shape() == loop.shape() && std::ranges::min(loop.shape()) > 1 &&
      access.indices == region.indices({loop.indices[0].variable(), loop.indices[1].variable()});
  return fits ? std::optional(region) : std::nullopt;
}

}  // namespace

std::optional<Copy> gather_of(const Parallel& loop, const Kernel& kernel) {
  const std::optional<Store> store = only_store(loop);
  if (!store || store->atomic || loop.layout || loop.indices.size() != 2) return std::nullopt;
  const Expr element = copied_value(*store, kernel);
  if (element->op != Op::Load) return std::nullopt;
  const ElementAccess from{element->name, element->operands};
  const ElementAccess to{store->buffer, store->indices};
  const bool gathers = is_stable(element, kernel);
  const std::optional<Region> source = (gathers ? rows_of : tile_of)(from, loop, kernel);
  const std::optional<Region> target = (gathers ? tile_of : rows_of)(to, loop, kernel);
  return source && target ? std::optional(Copy{*source, *target}) : std::nullopt;
}

Expr with_other_row(const Expr& element, const Parallel& loop,
                    const std::function<Expr(const Expr&)>& change) {
  if (element->op != Op::Load) return {};
  Exprs indices = element->operands;
  const auto row = std::ranges::find_if(
      indices, [&](const Expr& index) { return mentions(index, {loop.indices[0].name}); });
  if (row == indices.end() || ((*row)->type != DType::Int32 && (*row)->type != DType::Int64))
    return {};
  *row = change(*row);
  return with_operands(element, indices);
}

Expr copied_value(const Store& store, const Kernel& kernel) {
  const Expr& value = store.value;
  if (value->op != Op::Cast) return value;
  const bool widens = value->type == DType::Float32 && is_narrow_float(value.operand(0)->type);
  return widens || value->type == kernel.buffer(store.buffer).dtype() ? value.operand(0) : value;
}

void find_gathers(Kernel& kernel, Context& context) {
  replace_all<Parallel>(kernel.body, [&](const Stmt& stmt) -> Block {
    const std::optional<Copy> copy = gather_of(*stmt.as<Parallel>(), kernel);
    if (!copy) return {stmt};
    context.note(stmt.location, "this loop ", is_gathered(copy->source) ? "gathers" : "scatters",
                 " whole rows into `", copy->target.buffer, "`");
    return {{*copy}};
  });
}

}  // namespace tlt
