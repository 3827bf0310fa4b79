#include "backends/cuda/kept_rows.h"

#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "backends/cuda/barriers.h"
#include "backends/pipeline.h"
#include "passes/forms/find_gathers.h"
#include "passes/savings/guarded_rows.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

bool is_kept_row(const Expr& expr) { return expr->op == Op::Call && expr->name == "kept_row"; }

/// How many slots the steps of a loop store to in turn, or zero.
int64_t slots_in_turn(const Store& store, const For& steps, const Buffer& tile) {
  if (tile.rank() == 2) return 1;
  return tile.rank() == 3 && store.indices[0] == steps.variable() % tile.sizes[0] ? tile.shape()[0]
                                                                                  : 0;
}

/// Requires: `guarded_row`.
std::optional<Copy> keeping_copy(Parallel loop, const For& steps, const Kernel& kernel) {
  const Expr seen = loop.body[0].as<If>()->condition;
  Store store = *loop.body[0].as<If>()->then[0].as<Store>();
  const Buffer& tile = kernel.buffer(store.buffer);
  const int64_t slots = slots_in_turn(store, steps, tile);
  const Expr kept =
      select(less(steps.variable(), slots), -1, call("kept_row", {}, {slots}, DType::Int32));
  store.value = with_other_row(copied_value(store, kernel), loop, [&](const Expr& row) {
    return select(seen, maximum(row, -1), kept);
  });
  if (tile.space != Space::Shared || tile.layout || slots == 0 || !store.value ||
      store.value->type != tile.dtype())
    return std::nullopt;
  loop.body = {{store}};
  std::optional<Copy> copy = gather_of(loop, kernel);
  return copy && tensor_map_objection(kernel.buffer(copy->source.buffer), copy->source).empty()
             ? copy
             : std::nullopt;
}

bool clears(const Stmt& stmt, const Buffer& tile) {
  const auto* fill = stmt.as<Fill>();
  return fill != nullptr && fill->target == tile.whole() &&
         cast(fill->value, tile.dtype()) == zero(tile.dtype());
}

void keep_rows_in(Block& block, Kernel& kernel, Context& context) {
  for (auto outer = block.begin(); outer != block.end(); ++outer) {
    for (Block* inner : blocks_of(*outer)) keep_rows_in(*inner, kernel, context);
    auto* steps = outer->as<For>();
    if (steps == nullptr || steps->condition || !steps->start.is(0)) continue;
    for (auto stmt = steps->body.begin(); stmt != steps->body.end(); ++stmt) {
      if (guarded_row(*stmt) == nullptr) continue;
      const std::optional<Copy> copy = keeping_copy(*stmt->as<Parallel>(), *steps, kernel);
      if (!copy) continue;
      const Buffer& tile = kernel.buffer(copy->target.buffer);
      const auto fill =
          std::find_if(block.begin(), outer, [&](auto& s) { return clears(s, tile); });
      const int readers = count_readers(Block(stmt + 1, steps->body.end()), tile.name);
      if (fill == outer || count_writers(kernel.body, tile.name) != 2 || readers == 0 ||
          count_readers(kernel.body, tile.name) != readers)
        continue;
      context.note(stmt->location, "this loop gathers some rows into `", tile.name,
                   "`, and keeps the others");
      stmt->node = *copy;
      // A tile with slots loses its fill in `drop_slots`, if no reader can see another slot.
      if (tile.rank() == 2) fill->node = If{boolean(false), {}, {}};
      steps->kind = For::Kind::Pipelined;
      steps->stages = std::max<int64_t>(kept_slots(*copy),
                                        steps->stages ? steps->stages.constant().value_or(1) : 1);
    }
  }
}

}  // namespace

void keep_rows(Kernel& kernel, Context& context) {
  if (kernel.thread_count() % kWarpgroupThreads == 0) keep_rows_in(kernel.body, kernel, context);
}

void pin_slots(Kernel& kernel, Context& /*context*/) {
  walk(kernel.body, [&](const Stmt& stmt) {
    if (stmt.as<Copy>() == nullptr || kept_slots(*stmt.as<Copy>()) == 0) return;
    Buffer& tile = kernel.own_buffer(stmt.as<Copy>()->target.buffer);
    if (tile.ring == 0) throw Unadaptable(stmt.location, "no producer can gather these rows");
    tile.ring = kept_slots(*stmt.as<Copy>());
  });
}

int kept_slots(const Copy& copy) {
  int slots = 0;
  walk_exprs({copy}, [&](const Expr& expr) {
    if (is_kept_row(expr)) slots = static_cast<int>(expr->template_arguments.at(0));
  });
  return slots;
}

Region with_kept_places(Region source) {
  for (Range& range : source.ranges) {
    range.start = rewrite(range.start,
                          [](const Expr& part) { return is_kept_row(part) ? kKeptPlace : part; });
  }
  return source;
}

}  // namespace tlt
