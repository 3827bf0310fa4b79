#include "backends/cuda/rings.h"

#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "backends/cuda/form_clusters.h"
#include "backends/cuda/tensor_maps.h"
#include "layout/standard.h"
#include "passes/plan_shared.h"

namespace tlt {
namespace {

Expr counter(const std::string& name) { return load(name, DType::UInt32, {0}); }
Stmt advance(const std::string& name) { return {Store{name, {0}, counter(name) + 1}}; }

Expr slot_of(const Buffer& tile, const Expr& turn) {
  return tile.ring == 1 ? 0 : cast(turn % tile.ring, DType::Int32);
}
Expr parity_of(const Buffer& tile, const Expr& turn) {
  return cast(turn / tile.ring % 2, DType::Int32);
}

/// Adds the rings whose first reader lies inside a loop or a branch.
void find_skippable(const Block& block, Names& rings) {
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    for (const Block* inner : blocks_of(*stmt)) find_skippable(*inner, rings);
    const auto* handoff = stmt->as<Handoff>();
    if (handoff == nullptr || handoff->kind != Handoff::Kind::Acquire) continue;
    const auto reader = std::find_if(stmt, block.end(), [&](const Stmt& later) {
      return effects_of(later).reads.contains(handoff->buffer);
    });
    if (reader == block.end() || reader->as<Gemm>() == nullptr) rings.insert(handoff->buffer);
  }
}

}  // namespace

Rings::Rings(Threads& threads) : threads_(threads) {
  Kernel& kernel = threads.kernel;
  Names plainly_read;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (stmt.as<Gemm>() == nullptr) plainly_read.merge(own_effects(stmt).reads);
  });
  Names skippable;
  find_skippable(kernel.body, skippable);
  int64_t barriers = 0;
  for (size_t i = 0, count = kernel.buffers.size(); i < count; ++i) {
    const Buffer& tile = kernel.buffers[i];
    if (tile.ring == 0) continue;
    rings_[tile.name] = {&tile, barriers,
                         threads.add_registers(tile.name + "_turns", DType::UInt32, 1).name,
                         threads.add_registers(tile.name + "_releases", DType::UInt32, 1).name,
                         plainly_read.contains(tile.name) ? Leaving::AfterSyncWarp
                         : skippable.contains(tile.name)  ? Leaving::LaneByLane
                                                          : Leaving::AfterWgmma};
    barriers += int64_t{2} * tile.ring;
  }
  if (rings_.empty()) return;
  const int64_t offset = planned_shared_bytes(kernel);
  Buffer& buffer = kernel.add_buffer("ring_barriers", Space::Shared, DType::UInt64, {barriers});
  buffer.offset = offset;
  barriers_ = buffer.name;
}

Expr Rings::full(const Ring& ring, const Expr& turn) const {
  return address(barriers_, slot_of(*ring.tile, turn) + ring.first_barrier);
}

Expr Rings::free(const Ring& ring, const Expr& turn) const {
  return address(barriers_, slot_of(*ring.tile, turn) + ring.first_barrier + ring.tile->ring);
}

int Rings::sharers(const Ring& ring) const {
  return ring.tile->multicast ? threads_.kernel.cluster : 1;
}

Block Rings::set_up() const {
  Block block;
  Block barriers;
  for (const auto& [name, ring] : rings_) {
    for (const std::string& each : {ring.turns, ring.releases})
      block.push_back({Store{each, {0}, zero(DType::UInt32)}});
    for (int slot = 0; slot < ring.tile->ring; ++slot) {
      barriers.push_back(evaluate("mbarrier_init", {full(ring, slot), 1}));
      barriers.push_back(evaluate(
          "mbarrier_init", {free(ring, slot), int64_t{threads_.warps} * sharers(ring) *
                                                  (ring.leaving == Leaving::LaneByLane ? 32 : 1)}));
    }
  }
  barriers.push_back(evaluate("fence_async"));
  append(block, when(both(equal(threads_.warp.variable(), 0), equal(threads_.lane.variable(), 0)),
                     std::move(barriers)));
  block.push_back(evaluate(threads_.kernel.cluster > 1 ? "sync_cluster" : "sync_block"));
  return block;
}

Stmt Rings::await_free(const Ring& ring) const {
  const Expr turn = counter(ring.turns);
  return evaluate("mbarrier_wait", {free(ring, turn), parity_of(*ring.tile, turn) ^ 1});
}

Block Rings::fill(const Copy& copy) {
  const Ring& ring = rings_.at(copy.target.buffer);
  const Buffer& tile = *ring.tile;
  const Expr turn = counter(ring.turns);
  const Run panel = panel_of(*tile.layout);
  const int64_t rows = tile.shape()[1 - panel.dimension];
  const int blocks = sharers(ring);
  const TensorView view(threads_.kernel, copy.source, tile, rows / blocks);
  const Expr first_row = rank_in_cluster(blocks) * (rows / blocks);

  Block block{await_free(ring),
              evaluate("mbarrier_expect", {full(ring, turn), tile.bytes() / tile.ring})};
  append(block,
         threads_.unrolled(
             "panel", tile.shape()[panel.dimension] / panel.width, [&](const Expr& index) -> Block {
               Exprs corner{first_row, first_row};
               corner[panel.dimension] = index * panel.width;
               Exprs arguments = view.coordinates(corner);
               const Expr place = address(tile.name, slot_of(tile, turn) * tile.slot_elements() +
                                                         (index * rows + first_row) * panel.width);
               arguments.insert(arguments.begin(), {place, view.map(), full(ring, turn)});
               if (blocks > 1) return {evaluate("tma_multicast", std::move(arguments), {blocks})};
               return {evaluate("tma_load", std::move(arguments))};
             }));
  block.push_back(advance(ring.turns));
  return block;
}

Block Rings::drain() {
  Block block;
  for (const auto& entry : rings_) {
    const Ring& ring = entry.second;
    if (!ring.tile->multicast) continue;
    append(block, threads_.unrolled("slot", ring.tile->ring, [&](const Expr& /*slot*/) -> Block {
      return {await_free(ring), advance(ring.turns)};
    }));
  }
  return block;
}

Block Rings::hand_off(const Handoff& handoff) const {
  const Ring& ring = rings_.at(handoff.buffer);
  if (handoff.kind == Handoff::Kind::Acquire) {
    const Expr turn = counter(ring.turns);
    return {evaluate("mbarrier_wait", {full(ring, turn), parity_of(*ring.tile, turn)}),
            advance(ring.turns)};
  }
  Block block;
  if (ring.leaving == Leaving::AfterSyncWarp) block.push_back(evaluate("sync_warp"));
  const Expr barrier = free(ring, counter(ring.releases));
  const Expr lane = threads_.lane.variable();
  const auto arrive = [&](const Expr& rank) {
    return sharers(ring) > 1 ? evaluate("mbarrier_arrive_in", {barrier, rank})
                             : evaluate("mbarrier_arrive", {barrier});
  };
  if (ring.leaving == Leaving::LaneByLane) {
    for (int rank = 0; rank < sharers(ring); ++rank) block.push_back(arrive(rank));
  } else {
    append(block, when(less(lane, sharers(ring)), {arrive(lane)}));
  }
  block.push_back(advance(ring.releases));
  return block;
}

void Rings::select_slots(Block& consumers) const {
  rewrite_exprs(consumers, [&](const Expr& expr) {
    const auto found = expr->op == Op::Address ? rings_.find(expr->name) : rings_.end();
    if (found == rings_.end()) return expr;
    const Buffer& tile = *found->second.tile;
    return address(
        tile.name,
        slot_of(tile, counter(found->second.turns) - 1) * tile.slot_elements() + expr.operand(0));
  });
}

}  // namespace tlt
