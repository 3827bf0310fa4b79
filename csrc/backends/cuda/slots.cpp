#include "backends/cuda/slots.h"

#include <utility>

#include "lowering/lower.h"

namespace tlt {

Slots::Slots(Threads& threads) : threads_(threads) {
  const auto counter = [&](const std::string& hint) {
    return load(threads.add_registers(hint, DType::Int32, 1).name, DType::Int32, {0});
  };
  for (size_t i = 0, count = threads.kernel.buffers.size(); i < count; ++i) {
    const Buffer& tile = threads.kernel.buffers[i];
    if (!tile.alternates && tile.ahead == 0) continue;
    const Expr read = counter(tile.name + "_slot");
    counters_[tile.name] = {tile.alternates ? read : counter(tile.name + "_filled"), read};
  }
}

void Slots::count_writes(Block& block) const {
  rewrite(block, [&](Stmt stmt) -> Block {
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr || !counters_.contains(copy->target.buffer)) return {std::move(stmt)};
    return {advance(counters_.at(copy->target.buffer).written, copy->target.buffer),
            std::move(stmt)};
  });
  for (const auto& [tile, counters] : counters_) {
    block.insert(block.begin(), {Store{counters.read->name, {0}, 0}});
    if (counters.written != counters.read)
      block.insert(block.begin(), {Store{counters.written->name, {0}, 0}});
  }
}

std::optional<Block> Slots::lower(const Stmt& stmt) const {
  if (const auto* handoff = stmt.as<Handoff>();
      handoff != nullptr && counters_.contains(handoff->buffer)) {
    const auto& [written, read] = counters_.at(handoff->buffer);
    // A release follows the loop, and skips the slots that were prefetched past its end.
    return Block{handoff->kind == Handoff::Kind::Acquire ? advance(read, handoff->buffer)
                                                         : Stmt{Store{read->name, {0}, written}}};
  }
  const auto* copy = stmt.as<Copy>();
  if (copy == nullptr || copy->staging.empty()) return std::nullopt;
  const Buffer& tile = threads_.kernel.buffer(copy->target.buffer);
  if (tile.space != Space::Shared) return std::nullopt;
  Block block = lower_copy(*copy, threads_);
  if (tile.ahead > 0)
    shift_slots(block, tile, counters_.at(tile.name).written - counters_.at(tile.name).read);
  block.push_back(evaluate("copy_async_commit"));
  return block;
}

void Slots::select(Block& block) const {
  for (const auto& [tile, counters] : counters_)
    shift_slots(block, threads_.kernel.buffer(tile), counters.read);
}

Stmt Slots::advance(const Expr& counter, const std::string& tile) const {
  const int ahead = threads_.kernel.buffer(tile).ahead;
  return {Store{counter->name,
                {0},
                ahead > 1 ? tlt::select(less(counter, ahead), counter + 1, 0) : counter ^ 1}};
}

void shift_slots(Block& block, const Buffer& tile, const Expr& slots) {
  rewrite_exprs(block, [&](const Expr& expr) {
    if (expr->op != Op::Address || expr->name != tile.name) return expr;
    return address(tile.name, slots * tile.slot_elements() + expr.operand(0));
  });
}

}  // namespace tlt
