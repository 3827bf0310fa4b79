#include "backends/cuda/gathers.h"

#include <utility>

#include "analysis/bounds.h"
#include "backends/cuda/barriers.h"
#include "backends/cuda/kept_rows.h"
#include "ir/gathers.h"
#include "layout/standard.h"
#include "lowering/gathered_rows.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

Expr producer_warp(const Threads& threads) {
  // `warp` is known to be below the consumers' count. This is the same variable without that range.
  return variable(threads.warp.name, DType::Int32, Facts::below(threads.warps + 4)) % 4;
}

}  // namespace

Names gathered_tiles(const Kernel& kernel) {
  Names tiles;
  for (const Copy* copy : find_all<Copy>(kernel.producer)) {
    if (is_gathered(copy->source)) tiles.insert(copy->target.buffer);
  }
  return tiles;
}

Block in_one_producer(Block block, const Threads& threads) {
  return when(equal(producer_warp(threads), 0),
              joined({when(call("warp_leader", {}, {}, DType::Bool), std::move(block)),
                      {evaluate("sync_warp")}}));
}

Gather lower_gather(const Copy& copy, const Expr& slot, Threads& threads) {
  const Buffer& tensor = threads.kernel.buffer(copy.source.buffer);
  const Buffer& tile = threads.kernel.buffer(copy.target.buffer);
  const int64_t height = tile.shape()[0];
  const int64_t width = panel_of(*tile.layout).width;
  const int64_t vector = 16 / size_in_bytes(tile.dtype());
  const int64_t in_row = width / vector;               // Threads.
  const int64_t in_pass = kWarpgroupThreads / in_row;  // Rows.
  const int64_t passes = ceil_div(height, in_pass);
  const Expr thread = producer_warp(threads) * 32 + threads.lane.variable();
  const Expr own_row = thread / in_row;
  const Expr own_column = thread % in_row * vector;
  const auto row_of = [&](const Expr& pass) { return pass * in_pass + own_row; };
  const GatheredRows rows(with_kept_places(copy.source), passes, row_of, threads);

  // A pass is a whole number of the swizzle's periods.
  const Expr own_place =
      slot * tile.slot_elements() + Threads::shared_address(tile, {own_row, own_column}).operand(0);
  const auto copy_row = [&](const Expr& pass) {
    // A row's panels lie at constant distances from one address, which saves registers.
    const Exprs first = rows.indices(pass, own_column);
    Expr start = tensor_offset(tensor, first);
    // Under a branch LLVM would keep each distance in two registers, unless a maximum stops it.
    if (rows.has_choice() && at_most(0, first[copy.source.dimensions()[1]]).is(1))
      start = maximum(start, 0);
    return threads.unrolled("panel", tile.shape()[1] / width, [&](const Expr& panel) -> Block {
      const Exprs from = rows.indices(pass, panel * width + own_column);
      const Expr to = address(tile.name, own_place + (panel * height + pass * in_pass) * width);
      const Expr place = address(tensor.name, start + cast(panel, DType::Int64) * width);
      return {evaluate("copy_async", {to, place, in_range(tensor, from)}, {vector})};
    });
  };
  const auto is_copied = [&](const Expr& pass) {
    const Expr place = rows.indices(pass, 0)[copy.source.dimensions()[0]];
    return both(less(row_of(pass), height),
                kept_slots(copy) > 0 ? less(kKeptPlace, place) : boolean(true));
  };
  return {rows.look_ups(), threads.unrolled("pass", passes, [&](const Expr& pass) {
            return when(is_copied(pass), copy_row(pass));
          })};
}

}  // namespace tlt
