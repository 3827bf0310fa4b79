#include "backends/cuda/tma_stores.h"

#include <algorithm>
#include <utility>

#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "analysis/vectors.h"
#include "backends/cuda/barriers.h"
#include "backends/cuda/matrices.h"
#include "backends/cuda/staging.h"
#include "backends/cuda/tensor_maps.h"
#include "backends/cuda/tickets.h"
#include "lowering/lower.h"
#include "schedule/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// The fragments that leave through `copy`'s staging buffer one after another, if no other does.
/// Otherwise only its own.
std::vector<std::string> leaving_in_turn(const Copy& copy, const Kernel& kernel) {
  const auto is_staged = [&](const Copy* each) {
    return each != nullptr && each->staging == copy.staging;
  };
  const auto count = std::ranges::count_if(find_all<Copy>(kernel.body), is_staged);
  std::vector<std::string> found{copy.source.buffer};
  const auto look_at = [&](const Block& block) {
    std::vector<std::string> sources;
    for (const Stmt& stmt : block) {
      const auto* each = stmt.as<Copy>();
      if (is_staged(each) && std::ranges::count(sources, each->source.buffer) == 0)
        sources.push_back(each->source.buffer);
    }
    if (std::ssize(sources) == count) found = std::move(sources);
  };
  look_at(kernel.body);
  walk(kernel.body, [&](const Stmt& stmt) {
    for (const Block* inner : blocks_of(stmt)) look_at(*inner);
  });
  return found;
}

class StagedStore {
 public:
  StagedStore(const Copy& copy, Threads& threads)
      : copy_(copy),
        threads_(threads),
        fragment_(threads.kernel.buffer(copy.source.buffer)),
        staging_(threads.kernel.buffer(copy.staging)),
        columns_(panel_columns(copy, threads.kernel)),
        width_(staging_.shape()[1]),
        slots_(staging_.elements() / (kWarpRows * columns_) / threads.warps),
        panels_(panels_of(fragment_)),
        lane_(threads.lane.variable()) {
    for (const std::string& name : leaving_in_turn(copy, threads.kernel)) {
      if (name == fragment_.name) panels_before_ = panels_in_all_;
      panels_in_all_ += panels_of(threads.kernel.buffer(name));
    }
  }

  Block by_tma() {
    const Expr leads = equal(lane_, 0);
    // If every panel has a slot, all are written behind one fence. Otherwise halves take turns.
    const bool at_once = panels_ <= slots_;
    const int64_t half = std::max<int64_t>(slots_ / 2, 1);
    const int64_t together = at_once ? panels_ : half;
    return threads_.unrolled("batch", ceil_div(panels_, together), [&](const Expr& batch) {
      const auto each_panel = [&](const std::function<Block(const Expr&)>& body) {
        return threads_.unrolled("panel", together, [&](const Expr& i) {
          const Expr panel = batch * together + i;
          return when(less(panel, panels_), body(panel));
        });
      };
      // Before a slot is reused, TMA must have read it. The newest group of stores, which has half
      // of the slots at most, may stay pending unless this batch writes one of them.
      const bool wraps = panels_before_ == 0 && panels_in_all_ % slots_ != 0;
      const Expr needs_all =
          either(boolean(together + half > slots_), both(boolean(wraps), equal(batch, 0)));
      Block block = when(both(leads, needs_all), {evaluate("tma_wait_read", {}, {0})});
      append(block, when(both(leads, negation(needs_all)), {evaluate("tma_wait_read", {}, {1})}));
      block.push_back(evaluate("sync_warp"));
      append(block, each_panel([&](const Expr& panel) { return write(panel); }));
      append(block, {evaluate("fence_async"), evaluate("sync_warp")});

      const Block commit{evaluate("tma_commit")};
      const Block issue = each_panel(
          [&](const Expr& panel) { return joined({{start(panel)}, at_once ? commit : Block{}}); });
      append(block, when(leads, joined({issue, at_once ? Block{} : commit})));
      return block;
    });
  }

  /// TMA knows only the tensor's end, so a warp whose part crosses an earlier one stores by lanes.
  Block up_to_ends() {
    Region own = copy_.target;
    Region first = copy_.target;
    const Exprs start = corner(0);
    const Exprs last = corner(panels_ - 1);
    for (const int i : {0, 1}) {
      own = own.slice(i, last[i], i == column_dimension(fragment_) ? columns_ : kWarpRows);
      first = first.slice(i, start[i], 1);
    }
    const Block by_parts = joined({drain(), when(is_before_ends(first), by_lanes(true))});
    return {{If{is_before_ends(own), by_tma(), by_parts}}};
  }

  Block for_server() {
    const Expr group = threads_.warp.variable() / 4;
    return joined({{meet("sync_threads", kEmptyBarriers + group)},
                   threads_.unrolled("panel", panels_, [&](const Expr& i) { return write(i); }),
                   {evaluate("fence_async"), meet("arrive_threads", kFullBarriers + group)}});
  }

  Block by_server(const Expr& group, const Block& admission) {
    For warps{threads_.kernel.fresh_name("served"), 0, 4};
    warps.body = substitute(
        threads_.unrolled("panel", panels_, [&](const Expr& i) { return Block{start(i)}; }),
        {{threads_.warp.name, group * 4 + warps.variable()}});
    const Block stores{{warps}, evaluate("tma_commit"), evaluate("tma_wait_read", {}, {0})};
    const auto by_first_lane = [&](const Block& work) {
      return work.empty() ? work : joined({when(equal(lane_, 0), work), {evaluate("sync_warp")}});
    };
    return joined({{meet("arrive_threads", kEmptyBarriers + group)},
                   by_first_lane(admission),
                   {meet("sync_threads", kFullBarriers + group)},
                   by_first_lane(stores)});
  }

  [[nodiscard]] Block drain() const {
    return when(equal(lane_, 0), {evaluate("tma_wait_read", {}, {0})});
  }

  /// Coalesced stores without TMA, after a `drain`. A tile that TMA could store but for its early
  /// end `is_aligned`: it goes in vectors, and its loop stays rolled, which saves registers.
  Block by_lanes(bool is_aligned = false) {
    const Buffer tensor = cut_at_ends(threads_.kernel.buffer(copy_.target.buffer), copy_.target);
    const int along = contiguous_dimension(copy_, threads_.kernel);
    const auto is_cut =
        static_cast<bool>(copy_.target.ranges[copy_.target.dimensions()[along]].end);
    const int64_t width = is_aligned && !is_cut && row_alignment(tensor, copy_.target) >= 16
                              ? 16 / size_in_bytes(tensor.dtype())
                              : 1;
    const int64_t in_row = width_ / width;
    const int64_t runs = kWarpRows * columns_ / width / 32;  // Of each lane.
    const Expr vector = address(threads_.add_registers("vector", tensor.dtype(), width).name, 0);
    return threads_.unrolled("panel", panels_, [&](const Expr& panel) {
      Block steps{evaluate("sync_warp")};
      append(steps, write(panel));
      steps.push_back(evaluate("sync_warp"));
      const auto store = [&](const Expr& v) -> Block {
        const Expr run = v * 32 + lane_;
        const Exprs within = in_row >= 32 ? Exprs{v / (in_row / 32), v % (in_row / 32) * 32 + lane_}
                                          : Exprs{run / in_row, run % in_row * width};
        const Exprs in_tile{within[1 - along], within[along]};
        const Exprs index = copy_.target.indices(SplitIndex{corner(panel), in_tile}.sum());
        const Expr target = address(tensor.name, tensor_offset(tensor, index));
        return {evaluate("load_shared", {vector, place(panel, within)}, {width}),
                evaluate("store_global", {target, vector, in_range(tensor, index)}, {width})};
      };
      if (is_aligned) {
        For loop{threads_.kernel.fresh_name("v"), 0, runs};
        loop.body = store(loop.variable());
        steps.push_back({std::move(loop)});
      } else {
        append(steps, threads_.unrolled("v", runs, store));
      }
      return steps;
    });
  }

 private:
  static Stmt meet(const char* how, const Expr& barrier) {
    return evaluate(how, {barrier}, {kWarpgroupThreads + 32});
  }

  Stmt start(const Expr& panel) {
    const TensorView view(threads_.kernel, copy_.target, staging_, kWarpRows * columns_ / width_);
    Exprs arguments = view.coordinates(corner(panel));
    arguments.insert(arguments.begin(), {view.map(), address(staging_.name, slot(panel))});
    return evaluate(copy_.atomic ? "tma_add" : "tma_store", arguments);
  }

  [[nodiscard]] int64_t panels_of(const Buffer& fragment) const {
    return fragment.layout->size(Axis::Register) / (columns_ / 2);
  }
  /// The offset of a panel's slot. The last panel of `leaving_in_turn` takes the last slot, so the
  /// next copy knows which one may still be in use.
  [[nodiscard]] Expr slot(const Expr& panel) const {
    return (threads_.warp.variable() * slots_ +
            (panel + floor_mod(panels_before_ - panels_in_all_, slots_)) % slots_) *
           (kWarpRows * columns_);
  }
  [[nodiscard]] Expr place(const Expr& panel, const Exprs& within) const {
    return address(staging_.name,
                   slot(panel) + Threads::shared_address(staging_, within).operand(0));
  }
  /// The same, with fewer address registers. The constant column is XORed with the thread's,
  /// which can be done after the swizzle. The constant row is a multiple of 8, which the
  /// swizzle ignores, so it becomes an immediate offset.
  [[nodiscard]] Expr place(const Expr& panel, const SplitIndex& within) const {
    const Expr own = Threads::shared_address(staging_, within.thread).operand(0);
    return address(staging_.name,
                   slot(panel) + (own ^ within.constant[1]) + within.constant[0] * width_);
  }
  /// The index in the tile at which this warp's part of a panel starts.
  [[nodiscard]] Exprs corner(const Expr& panel) const {
    return warp_corner(threads_, *fragment_.layout, panel * (columns_ / 2)).sum();
  }

  /// Stores the `v`th run of 16 columns of a panel.
  [[nodiscard]] Stmt store_matrices(const Expr& panel, const Expr& v, const Expr& registers) const {
    const bool is_transposed = transposes(copy_, threads_.kernel);
    const SplitIndex row{matrix_row(lane_, is_transposed),
                         is_transposed ? Exprs{v * 16, 0} : Exprs{0, v * 16}};
    return evaluate("store_matrices", {place(panel, row), registers}, {is_transposed ? 1 : 0});
  }

  Block write(const Expr& panel) {
    const bool by_matrices = is_half(staging_.dtype());
    const int64_t count = by_matrices ? 8 : 2;
    const Buffer& vector = threads_.add_registers("vector", staging_.dtype(), count);
    // Under the swizzle, the float32 pairs of two neighbouring rows would fall on the same banks.
    // So the lanes of odd rows go through the panel's halves in the other order.
    const Expr crosses = by_matrices || columns_ != 32 ? 0 : lane_ / 4 % 2;
    return threads_.unrolled("v", columns_ / 2 / count, [&](const Expr& v) {
      Block block = assign_registers(threads_, vector, 0, count, [&](const Expr& i) {
        const auto value = [&](const Expr& run) {
          return load(fragment_.name, fragment_.dtype(),
                      {panel * (columns_ / 2) + run * count + i});
        };
        return select(equal(crosses, 0), value(v), value(v ^ 4));
      });
      const Expr registers = address(vector.name, 0);
      block.push_back(
          by_matrices ? store_matrices(panel, v, registers)
                      : evaluate("store_shared",
                                 {place(panel, SplitIndex{{lane_ / 4, lane_ % 4 * 2 + crosses * 16},
                                                          {v % 2 * 8, v / 2 * 8}}),
                                  registers},
                                 {count}));
      return block;
    });
  }

  const Copy& copy_;
  Threads& threads_;
  const Buffer& fragment_;
  const Buffer& staging_;
  int64_t columns_;  ///< Of a panel. With 16 rows on 32 lanes, a lane has `columns_ / 2` values.
  int64_t width_;    ///< Of a panel as it is staged: its columns, or if transposed its rows.
  int64_t slots_;
  int64_t panels_;
  Expr lane_;
  int64_t panels_before_ = 0;  ///< Among those that leave in turn.
  int64_t panels_in_all_ = 0;
};

/// Sorts staging buffers by whether a server should start their stores, and whether it can.
struct ServerSurvey {
  const Kernel& kernel;
  Names unstable = unstable_variables(kernel);
  Names wanted{};
  Names refused{};

  void survey(const Block& block, bool is_hot, bool is_predictable) {
    for (const Stmt& stmt : block) {
      const bool is_stable = is_predictable && has_stable_operands(stmt, kernel, unstable);
      const auto* loop = stmt.as<For>();
      for (const Block* inner : blocks_of(stmt))
        survey(*inner, is_hot || (loop != nullptr && loop->kind == For::Kind::Pipelined),
               is_stable);
      const auto* copy = stmt.as<Copy>();
      if (copy == nullptr || copy->staging.empty() || kernel.space(copy->target) != Space::Global)
        continue;
      if (is_hot) wanted.insert(copy->staging);
      const int64_t values = kernel.buffer(copy->source.buffer).layout->size(Axis::Register);
      const bool fits = kernel.buffer(copy->staging).elements() >= values * kernel.thread_count();
      if (!is_stable || !fits || !tma_objection(*copy, kernel).empty() ||
          !is_before_ends(copy->target).is(1))
        refused.insert(copy->staging);
    }
  }
};

}  // namespace

Names served_buffers(const Kernel& kernel) {
  if (kernel.producer.empty() || kernel.thread_count() > kMostServedGroups * kWarpgroupThreads)
    return {};
  ServerSurvey buffers{kernel};
  buffers.survey(kernel.body, false, true);
  for (const std::string& name : buffers.refused) buffers.wanted.erase(name);
  return buffers.wanted;
}

Block lower_server(const Names& served, const Expr& group, Threads& threads) {
  const Names unstable = unstable_variables(threads.kernel);
  Block block = threads.kernel.body;
  rewrite(block, [&](Stmt stmt) -> Block {
    const auto* copy = stmt.as<Copy>();
    const bool steers = stmt.as<Let>() || stmt.as<If>() || stmt.as<For>();
    const bool kept = copy != nullptr ? served.contains(copy->staging) : steers;
    return kept && has_stable_operands(stmt, threads.kernel, unstable) ? Block{stmt} : Block{};
  });
  std::optional<ServedTickets> tickets;
  block = lower_block(block, threads, [&](const Stmt& stmt) -> std::optional<Block> {
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr) return std::nullopt;
    const auto& ticket = copy->ticket;
    if (ticket && !tickets) tickets.emplace(ticket->counter.buffer, threads);
    return StagedStore(*copy, threads).by_server(group, ticket ? tickets->admit(*ticket) : Block{});
  });
  return tickets ? tickets->around(std::move(block)) : block;
}

Block lower_staged_store(const Copy& copy, bool is_served, Threads& threads) {
  StagedStore store(copy, threads);
  if (is_served) return store.for_server();
  if (!tma_objection(copy, threads.kernel).empty())
    return copy.atomic ? lower_copy({copy.source, copy.target, true}, threads)
                       : joined({store.drain(), store.by_lanes()});
  return is_before_ends(copy.target).is(1) ? store.by_tma() : store.up_to_ends();
}

}  // namespace tlt
