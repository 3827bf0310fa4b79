#include <cmath>
#include <utility>

#include "analysis/bounds.h"
#include "analysis/effects.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/sweep.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

const Store* only_store(const Block& block) {
  return block.size() == 1 ? block.front().as<Store>() : nullptr;
}

/// Turns `if c { x[i] = a }` into `x[i] = select(c, a, x[i])`, and likewise with an `else`.
Stmt without_branch(const Kernel& kernel, Stmt stmt) {
  const auto* branch = stmt.as<If>();
  const Store* store = branch ? only_store(branch->then) : nullptr;
  if (store == nullptr) return stmt;
  const Buffer& buffer = kernel.buffer(store->buffer);
  if (buffer.space == Space::Global || !in_range(buffer, store->indices).is(1)) return stmt;

  Expr otherwise = load(buffer.name, buffer.dtype(), store->indices);
  if (!branch->otherwise.empty()) {
    const Store* other = only_store(branch->otherwise);
    if (!other || other->buffer != buffer.name || other->indices != store->indices) return stmt;
    otherwise = other->value;
  }
  return {Store{buffer.name, store->indices, select(branch->condition, store->value, otherwise)}};
}

/// A call does that as fast as a loop, and compiles sooner.
bool clears_tile(const Buffer& tile, const Fill& fill) {
  const Expr& value = fill.value->op == Op::Cast ? fill.value.operand(0) : fill.value;
  const bool is_zero =
      value.is(0) || (value->op == Op::Real && value->real == 0 && !std::signbit(value->real));
  return is_zero && tile.layout && fill.target == tile.whole();
}

Block nest_of(const Kernel& kernel, Stmt stmt, int lanes) {
  const int axis = cheapest_axis(stmt, kernel, lanes);
  auto& [indices, body, layout] = *stmt.as<Parallel>();
  rewrite(body, [&](Stmt inner) { return Block{without_branch(kernel, std::move(inner))}; });
  const auto wrap = [](const Index& index, For::Kind kind, Block inner) {
    return Block{{For{index.name, 0, index.extent, kind, std::move(inner)}}};
  };
  Block nest = wrap(indices[axis], For::Kind::Vectorized, std::move(body));
  for (int i = static_cast<int>(indices.size()) - 1; i >= 0; --i) {
    if (i != axis) nest = wrap(indices[i], For::Kind::Serial, std::move(nest));
  }
  return nest;
}

}  // namespace

void vectorize_loops(Kernel& kernel, Context& context) {
  Block body = kernel.body;
  rewrite(body, [&](Stmt stmt) -> Block {
    Block block;
    if (auto* fill = stmt.as<Fill>()) {
      const Buffer& tile = kernel.buffer(fill->target.buffer);
      if (clears_tile(tile, *fill))
        return {evaluate("store_zeros", {address(tile.name, 0), tile.slot_elements()})};
      if (!own_effects(stmt).reads.empty()) {  // The value may come from the tile itself.
        const Let value{kernel.fresh_name("value"), fill->value};
        block.push_back({value});
        fill->value = value.variable();
      }
      stmt = for_each_element(kernel, fill->target.shape(), [&](const Exprs& indices) {
        return store_to(kernel, fill->target, indices, fill->value);
      });
    }
    append(block, stmt.as<Parallel>() ? nest_of(kernel, std::move(stmt), lanes_of(context.target))
                                      : Block{std::move(stmt)});
    return block;
  });
  kernel.body = std::move(body);
}

}  // namespace tlt::cpu
