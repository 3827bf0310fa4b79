#include <algorithm>
#include <utility>

#include "backends/cpu/passes.h"
#include "backends/cpu/tasks.h"

namespace tlt::cpu {
namespace {

/// Whether a value moves with one of `names`. One that is clamped or looked up may not.
bool moves_with(const Expr& value, const Names& names) {
  const Op op = value->op;
  if (op == Op::Variable) return names.contains(value->name);
  if (op == Op::Min || op == Op::Max || op == Op::Select || op == Op::Load) return false;
  return std::ranges::any_of(value->operands, [&](const Expr& x) { return moves_with(x, names); });
}

/// Whether blocks that differ only in this index add tiles to the same places. It is a guess, on
/// which only the order of the additions depends.
bool shares_sums(const Kernel& kernel, const Index& index) {
  Names moving{index.name};
  bool shares = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>(); let != nullptr && moves_with(let->value, moving))
      moving.insert(let->name);
    if (const auto* loop = stmt.as<For>();
        loop != nullptr && moves_with(loop->start, moving) && moves_with(loop->end, moving)) {
      moving.insert(loop->name);
    }
    if (const auto* copy = stmt.as<Copy>(); copy != nullptr && copy->atomic) {
      shares |= std::ranges::none_of(
          copy->target.ranges, [&](const Range& range) { return moves_with(range.start, moving); });
    }
  });
  return shares;
}

Expr count_of(const std::vector<Index>& indices) {
  Expr count = integer(1, DType::Int64);
  for (const Index& index : indices) count = count * maximum(index.extent, 0);
  return count;
}

/// Defines the indices, the first of which changes fastest, from a block's number.
Block indices_from(Expr number, const std::vector<Index>& indices) {
  Block lets;
  for (const Index& index : indices) {
    const Expr extent = maximum(index.extent, 1);
    const Expr value = &index == &indices.back() ? number : number % extent;
    lets.push_back({Let{index.name, cast(value, index.variable()->type)}});
    number = number / extent;
  }
  return lets;
}

}  // namespace

void flatten_grid(Kernel& kernel, Context& context) {
  if (kernel.band) context.note(kernel.location, "no bands: tasks are handed out in grid order");
  kernel.band.reset();
  std::vector<Index> order = kernel.grid;
  const auto others = std::ranges::stable_partition(
      order, [&](const Index& index) { return !index.extent.is(1) && shares_sums(kernel, index); });
  const std::vector<Index> sharing(order.begin(), others.begin());
  if (sharing.empty()) {
    kernel.grid = {{kernel.fresh_name("task"), count_of(order)}};
    kernel.body = joined({indices_from(kernel.grid[0].variable(), order), kernel.body});
    return;
  }

  context.note(kernel.location, "blocks along ",
               join(sharing, " and ", [](const Index& index) { return cat("`", index.name, "`"); }),
               " add to the same tiles, so one thread runs them in order if that leaves few idle");
  const Expr threads = call("processors", {}, {}, DType::Int32, {1, INT32_MAX, 1});
  const Expr is_grouped = fills_threads(count_of({others.begin(), others.end()}), threads);
  const Expr blocks_a_task = maximum(is_grouped * count_of(sharing), 1);
  const Index task{kernel.fresh_name("task"), count_of(order) / blocks_a_task};
  const Expr count = call("on_host", {blocks_a_task}, {}, DType::Int64, {1, INT64_MAX, 1});
  For blocks{kernel.fresh_name("turn"), integer(0, DType::Int64), count};
  blocks.body =
      joined({indices_from(task.variable() * count + blocks.variable(), order), kernel.body});
  kernel.body = {{std::move(blocks)}};
  kernel.grid = {task};
}

}  // namespace tlt::cpu
