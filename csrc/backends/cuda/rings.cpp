#include "backends/cuda/rings.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "analysis/effects.h"
#include "backends/cuda/barriers.h"
#include "backends/cuda/gathers.h"
#include "backends/cuda/passes.h"
#include "backends/cuda/slots.h"
#include "backends/cuda/tensor_maps.h"
#include "layout/standard.h"
#include "passes/placement/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// TMA takes five times as long over the missing rows of a box that straddles its tensor's end. A
/// box that lies wholly outside costs less. Each one keeps the issuing thread busy, though.
constexpr int64_t kBoxRows = 32;

/// Whether a tile always starts at its tensor's first row, and may reach past the last.
bool has_few_rows(const Buffer& tile, const Kernel& kernel) {
  return std::ranges::all_of(find_all<Copy>(kernel.producer), [&](const Copy* copy) {
    if (copy->target.buffer != tile.name) return true;
    const int rows = copy->source.dimensions()[0];
    const Range& range = copy->source.ranges[rows];
    const Expr& size = kernel.buffer(copy->source.buffer).sizes[rows];
    return range.start.is(0) && !at_most(range.extent, size).is(1);
  });
}

// A counter's low bits are the slot, and the next is the parity. A depth that is no power of two
// makes it jump the unused values, which costs less than a division.

Expr counter(const std::string& name) { return load(name, DType::UInt32, {0}); }

Expr slot_in(const std::string& name, int depth) {
  return depth == 1 ? 0 : cast(counter(name) % next_power_of_two(depth), DType::Int32);
}
Expr parity_in(const std::string& name, int depth) {
  return cast(counter(name) / next_power_of_two(depth) % 2, DType::Int32);
}

/// Sets a counter so that its first `advance` gives slot 0 and parity 0.
Stmt reset(const std::string& name, int depth) {
  return {Store{name, {0}, integer(next_power_of_two(depth) + depth - 1, DType::UInt32)}};
}
Stmt advance(const std::string& name, int depth) {
  const Expr wraps = equal(slot_in(name, depth), depth - 1);
  const Expr step =
      is_power_of_two(depth) ? 1 : select(wraps, next_power_of_two(depth) - depth + 1, 1);
  return {Store{name, {0}, counter(name) + step}};
}

struct Usage {
  std::vector<std::string> order;  ///< Of first acquiring.
  /// For each tile, the unbroken runs of acquires or of releases that it is part of.
  std::map<std::string, std::vector<const Stmt*>> runs;
  Names skippable;  ///< Their first reader lies inside a loop or a branch.

  void add(const Block& block) {
    const Stmt* run = nullptr;
    for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
      for (const Block* inner : blocks_of(*stmt)) add(*inner);
      const auto* handoff = stmt->as<Handoff>();
      if (handoff == nullptr) {
        run = nullptr;
        continue;
      }
      if (run == nullptr || run->as<Handoff>()->kind != handoff->kind) run = &*stmt;
      if (!runs.contains(handoff->buffer)) order.push_back(handoff->buffer);
      runs[handoff->buffer].push_back(run);
      if (handoff->kind != Handoff::Kind::Acquire) continue;
      const auto reader = std::find_if(stmt, block.end(), [&](const Stmt& later) {
        return effects_of(later).reads.contains(handoff->buffer);
      });
      if (reader == block.end() || reader->as<Gemm>() == nullptr) skippable.insert(handoff->buffer);
    }
  }
};

}  // namespace

Rings::Rings(Threads& threads) : threads_(threads), gathered_(gathered_tiles(threads.kernel)) {
  Kernel& kernel = threads.kernel;
  Names plainly_read;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (stmt.as<Gemm>() == nullptr) plainly_read.merge(own_effects(stmt).reads);
  });
  Usage usage;
  usage.add(kernel.body);

  std::map<std::tuple<std::vector<const Stmt*>, int, Leaving>, Ring*> alike;
  for (const std::string& name : usage.order) {
    const Buffer& tile = kernel.buffer(name);
    if (tile.ring == 0) continue;
    const Leaving leaving = plainly_read.contains(name)      ? Leaving::AfterSyncWarp
                            : usage.skippable.contains(name) ? Leaving::LaneByLane
                                                             : Leaving::AfterWgmma;
    Ring*& ring = alike[{usage.runs[name], tile.ring, leaving}];
    if (ring == nullptr) ring = &add_ring(tile, leaving);
    if (gathered_.contains(name)) {
      ++ring->gathers;
    } else {
      ring->slot_bytes += tile.bytes() / tile.ring;
    }
    if (tile.multicast) ring->sharers = kernel.cluster;
    ring_of_[name] = ring;
  }
  if (rings_.empty()) return;
  const int64_t offset = planned_shared_bytes(kernel);
  Buffer& buffer =
      kernel.add_buffer("ring_barriers", Space::Shared, DType::UInt64, {barrier_count_});
  buffer.offset = offset;
  barriers_ = buffer.name;
}

Rings::Ring& Rings::add_ring(const Buffer& leader, Leaving leaving) {
  Ring& ring = rings_.emplace_back(Ring{leader.name, leader.ring, leaving, barrier_count_});
  barrier_count_ += int64_t{2} * ring.depth;
  ring.taken = threads_.add_registers(leader.name + "_taken", DType::UInt32, 1).name;
  ring.released = threads_.add_registers(leader.name + "_released", DType::UInt32, 1).name;
  return ring;
}

Expr Rings::full(const Ring& ring, const Expr& slot) const {
  return address(barriers_, slot + ring.first_barrier);
}

Expr Rings::free(const Ring& ring, const Expr& slot) const {
  return address(barriers_, slot + ring.first_barrier + ring.depth);
}

Block Rings::set_up() const {
  Block block;
  Block once;
  for (const TensorMap& map : threads_.kernel.maps)
    once.push_back(evaluate("prefetch_map", {variable(map.name, DType::Handle)}));
  for (const Ring& ring : rings_) {
    append(block, {reset(ring.taken, ring.depth), reset(ring.released, ring.depth)});
    const int releases =
        threads_.warps * ring.sharers * (ring.leaving == Leaving::LaneByLane ? 32 : 1);
    const int fillers = (ring.slot_bytes > 0 ? 1 : 0) + ring.gathers * kWarpgroupThreads;
    for (int slot = 0; slot < ring.depth; ++slot) {
      once.push_back(evaluate("mbarrier_init", {full(ring, slot), fillers}));
      once.push_back(evaluate("mbarrier_init", {free(ring, slot), releases}));
    }
  }
  once.push_back(evaluate("fence_async"));
  append(block, when(both(equal(threads_.warp.variable(), 0), equal(threads_.lane.variable(), 0)),
                     std::move(once)));
  block.push_back(evaluate(threads_.kernel.cluster > 1 ? "sync_cluster" : "sync_block"));
  return block;
}

Block Rings::take_next(const Ring& ring, bool when_full) const {
  const Expr slot = slot_in(ring.taken, ring.depth);
  const Expr parity = parity_in(ring.taken, ring.depth);
  return {advance(ring.taken, ring.depth),
          when_full ? evaluate("mbarrier_wait", {full(ring, slot), parity})
                    : evaluate("mbarrier_wait", {free(ring, slot), parity ^ 1})};
}

Block Rings::in_first_thread(Block block) const {
  return has_gathers() && !block.empty() ? in_one_producer(std::move(block), threads_) : block;
}

Block Rings::fill(const Copy& copy) {
  const Ring& ring = *ring_of_.at(copy.target.buffer);
  const Expr slot = slot_in(ring.taken, ring.depth);
  Block wait;
  Block expect;
  if (copy.target.buffer == ring.leader &&
      std::ranges::all_of(copy.target.ranges,
                          [](const Range& range) { return range.start.is(0); })) {
    wait = take_next(ring, false);
    if (ring.slot_bytes > 0)
      expect = {evaluate("mbarrier_expect", {full(ring, slot), ring.slot_bytes})};
  }
  // A thread that no slot waits for could fall a lap behind, so it must keep away from the ring.
  if (ring.gathers == 0) return in_first_thread(joined({wait, expect, load_boxes(copy, ring)}));
  if (!gathered_.contains(copy.target.buffer))
    return joined({wait, in_first_thread(joined({expect, load_boxes(copy, ring)}))});
  const auto [look_ups, copies] = lower_gather(copy, slot, threads_);
  return joined({look_ups,
                 wait,
                 in_first_thread(expect),
                 copies,
                 {evaluate("copy_async_arrive", {full(ring, slot)})}});
}

Block Rings::load_boxes(const Copy& copy, const Ring& ring) {
  const Buffer& tile = threads_.kernel.buffer(copy.target.buffer);
  const Expr slot = slot_in(ring.taken, ring.depth);
  const Run panel = panel_of(*tile.layout);
  const int64_t rows = tile.shape()[1 - panel.dimension];
  const int blocks = tile.multicast ? ring.sharers : 1;
  const int64_t own_rows = copy.target.shape()[1 - panel.dimension] / blocks;
  const bool is_cut =
      has_few_rows(tile, threads_.kernel) && panel.dimension == 1 && own_rows % kBoxRows == 0;
  const int64_t box_rows = is_cut ? kBoxRows : own_rows;
  const Expr& piece = copy.target.ranges[1 - panel.dimension].start;
  const TensorView view(threads_.kernel, copy.source, tile, box_rows);

  const int64_t panels = tile.shape()[panel.dimension] / panel.width;
  const int64_t boxes = panels * (own_rows / box_rows);
  return threads_.unrolled("box", boxes, [&](const Expr& box) -> Block {
    const Expr index = box % panels;
    const Expr first_row = rank_in_cluster(blocks) * own_rows + box / panels * box_rows;
    Exprs corner{first_row, first_row};
    corner[panel.dimension] = index * panel.width;
    Exprs arguments = view.coordinates(corner);
    const Expr place = address(
        tile.name, slot * tile.slot_elements() + (index * rows + piece + first_row) * panel.width);
    arguments.insert(arguments.begin(), {place, view.map(), full(ring, slot)});
    if (blocks > 1) return {evaluate("tma_multicast", std::move(arguments), {blocks})};
    return {evaluate("tma_load", std::move(arguments))};
  });
}

Block Rings::drain() {
  Block block;
  for (const Ring& ring : rings_) {
    if (ring.sharers == 1) continue;
    append(block, threads_.unrolled("slot", ring.depth,
                                    [&](const Expr& /*slot*/) { return take_next(ring, false); }));
  }
  if (!has_gathers()) return block;
  return joined({in_first_thread(block),
                 {evaluate("copy_async_commit"), evaluate("copy_async_wait", {}, {0})}});
}

Block Rings::clear_past_end(const Buffer& tile, const Range& rows) const {
  // A swizzle moves a vector only within its row of a panel.
  const int64_t width = panel_of(*tile.layout).width;
  const int64_t vector = 16 / size_in_bytes(tile.dtype());
  const int64_t in_row = tile.shape()[1] / vector;
  const int64_t threads = int64_t{32} * threads_.warps;
  const Buffer& zeros = threads_.add_registers("zeros", tile.dtype(), vector);
  Block block = threads_.unrolled("r", vector, [&](const Expr& i) -> Block {
    return {{Store{zeros.name, {i}, zero(tile.dtype())}}};
  });

  const Expr last = rows.start + rows.extent;
  const Expr count = (last - maximum(rows.end, rows.start)) * in_row;
  For loop{threads_.kernel.fresh_name("turn"), 0, (maximum(count, 0) + (threads - 1)) / threads};
  const Expr index =
      loop.variable() * threads + threads_.warp.variable() * 32 + threads_.lane.variable();
  const Expr row = last - 1 - index / in_row;
  const Expr column = index % in_row * vector;
  const Expr place =
      address(tile.name, (column / width * tile.shape()[0] + row) * width + column % width);
  loop.body = when(less(index, count),
                   {evaluate("store_shared", {place, address(zeros.name, 0)}, {vector})});
  append(block, {{std::move(loop)}, evaluate("fence_async")});
  append(block, threads_.barrier);
  return when(less(rows.end, last), std::move(block));
}

Block Rings::hand_off(const Handoff& handoff) const {
  const Ring& ring = *ring_of_.at(handoff.buffer);
  const bool leads = handoff.buffer == ring.leader;
  if (handoff.kind == Handoff::Kind::Acquire) {
    const Range& rows = handoff.rows;
    Block block = leads && (!rows.end || rows.start.is(0)) ? take_next(ring, true) : Block{};
    // wgmma may see what cp.async wrote only after a fence.
    if (leads && ring.gathers > 0 && !block.empty()) block.push_back(evaluate("fence_copies"));
    if (rows.end) append(block, clear_past_end(threads_.kernel.buffer(handoff.buffer), rows));
    return block;
  }
  if (!leads) return {};

  Block block{advance(ring.released, ring.depth)};
  if (ring.leaving == Leaving::AfterSyncWarp) block.push_back(evaluate("sync_warp"));
  const Expr barrier = free(ring, slot_in(ring.released, ring.depth));
  const Expr lane = threads_.lane.variable();
  const auto arrive = [&](const Expr& rank) {
    return ring.sharers > 1 ? evaluate("mbarrier_arrive_in", {barrier, rank})
                            : evaluate("mbarrier_arrive", {barrier});
  };
  if (ring.leaving == Leaving::LaneByLane) {
    for (int rank = 0; rank < ring.sharers; ++rank) block.push_back(arrive(rank));
  } else {
    append(block, when(less(lane, ring.sharers), {arrive(lane)}));
  }
  return block;
}

void Rings::step_back(Block& block, const std::string& tile) const {
  const Ring& ring = *ring_of_.at(tile);
  shift_slots(block, threads_.kernel.buffer(tile),
              select(equal(slot_in(ring.taken, ring.depth), 0), ring.depth - 1, -1));
}

void Rings::select_slots(Block& consumers) const {
  for (const auto& [tile, ring] : ring_of_)
    shift_slots(consumers, threads_.kernel.buffer(tile), slot_in(ring->taken, ring->depth));
}

}  // namespace tlt
