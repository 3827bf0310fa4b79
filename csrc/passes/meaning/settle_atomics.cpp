#include <utility>

#include "ir/merges.h"
#include "passes/layouts/tile_loops.h"
#include "passes/meaning/passes.h"

namespace tlt {

namespace {

void share_previous(Block& block, Kernel& kernel) {
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    if (stmt->as<Parallel>() != nullptr) continue;
    for (Block* inner : blocks_of(*stmt)) share_previous(*inner, kernel);
    auto* add = stmt->as<Store>();
    if (add == nullptr || add->previous.empty()) continue;
    const DType type = kernel.buffer(add->previous).dtype();
    const std::string found = kernel.add_buffer("found", Space::Local, type, {1}).name;
    Buffer& cell = kernel.add_buffer(add->previous + "_cell", Space::Shared, type, {1});
    cell.transient = true;
    const Store learn{std::exchange(add->previous, found), {0}, load(cell.name, type, {0})};
    const Store tell{cell.name, {0}, load(found, type, {0})};
    stmt->node = Parallel{{{kernel.fresh_name("e"), 1}}, {*stmt, {tell}}};
    stmt = block.insert(stmt + 1, {learn, stmt->location});
  }
}

}  // namespace

void settle_atomics(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& stmt) {
    if (const auto* copy = stmt.as<Copy>();
        copy != nullptr && copy->atomic && kernel.space(copy->target) != Space::Global) {
      const bool is_local = kernel.space(copy->target) == Space::Local;
      stmt.node = loop_of(kernel, *copy, is_local ? Spread::Serial : Spread::Parallel).node;
    }
  });
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || !store->atomic || kernel.buffer(store->buffer).space == Space::Global)
      return {std::move(stmt)};
    Buffer& target = kernel.own_buffer(store->buffer);
    if (target.space == Space::Local || context.target.platform == Platform::Cpu) {
      const Expr before = load(target.name, target.dtype(), store->indices);
      Block block;
      if (!store->previous.empty())
        block.push_back(
            {Store{store->previous, {0}, cast(before, kernel.buffer(store->previous).dtype())}});
      block.push_back({Store{target.name, store->indices, after_atomic(*store, before)}});
      return block;
    }
    if (target.space == Space::Fragment) {
      context.note(stmt.location, "`", target.name,
                   "` is in shared memory: threads update it atomically");
      target.space = Space::Shared;
      target.layout.reset();
    }
    return {std::move(stmt)};
  });
  if (context.target.platform != Platform::Cpu) share_previous(kernel.body, kernel);
}

}  // namespace tlt
