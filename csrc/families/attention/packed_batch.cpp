#include "families/attention/packed_batch.h"

#include "kernels/bound_sequences.h"
#include "kernels/plan_tiles.h"
#include "support/arithmetic.h"

namespace tlt::jit {

TilePlanner::TilePlanner(const PackedBatch& batch, int64_t query_rows, int64_t key_rows,
                         Executor& executor, const PagedKeys& paged)
    : sequences_(batch.planned_sequences()),
      rows_{query_rows, key_rows},
      executor_(executor),
      bounds_(executor.workspace(DType::Int32, {2, sequences_ + 1})) {
  kernels::bound_sequences::BoundSequences{.query_offsets = batch.query_offsets,
                                           .key_offsets = batch.key_offsets,
                                           .bounds = bounds_,
                                           .pages = paged.table,
                                           .query_rows = query_rows,
                                           .key_rows = key_rows,
                                           .page_size = paged.page_size,
                                           .pool = paged.pages,
                                           .reach = paged.reach}
      .launch(executor);
}

Operand TilePlanner::plan(Side side, int64_t tile_rows, int64_t overhang) {
  using namespace kernels::plan_tiles;
  const int64_t most_rows =
      rows_.at(static_cast<int>(side)) + sequences_ * (overhang + tile_rows - 1);
  const Operand plan =
      executor_.workspace(DType::Int32, {round_up(most_rows / tile_rows, 2), kFields});
  PlanTiles{.bounds = bounds_,
            .plan = plan,
            .tile_rows = tile_rows,
            .overhang = overhang,
            .owns_keys = side == Side::Keys}
      .launch(executor_);
  return plan;
}

}  // namespace tlt::jit
