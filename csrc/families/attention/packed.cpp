#include "families/attention/packed.h"

#include "kernels/bound_sequences.h"
#include "kernels/plan_tiles.h"

namespace tlt::jit {

Operand bound_sequences(const AttentionOperands& operands, Executor& executor) {
  const PackedBatch& batch = *operands.packed;
  kernels::bound_sequences::BoundSequences call{
      .query_offsets = batch.query_offsets,
      .key_offsets = batch.key_offsets,
      .bounds = executor.workspace(DType::Int32, {2, batch.planned_sequences() + 1}),
      .pages = operands.pages,
      .query_rows = operands.q.sizes[kLength],
      .key_rows = operands.pages ? kMaxSize : operands.k.sizes[kLength]};
  if (operands.pages) {
    call.page_size = operands.k.sizes[kLength];
    call.pool = operands.k.sizes[kBatch];
    call.reach = operands.window.value_or(Window{}).left;
  }
  call.launch(executor);
  return call.bounds;
}

Operand plan_tiles(const AttentionOperands& operands, const Operand& bounds, Side side,
                   int64_t tile_rows, int64_t overhang, Executor& executor) {
  using namespace kernels::plan_tiles;
  const int64_t most_rows = (side == Side::Keys ? operands.k : operands.q).sizes[kLength] +
                            operands.packed->planned_sequences() * (overhang + tile_rows - 1);
  const Operand plan =
      executor.workspace(DType::Int32, {round_up(most_rows / tile_rows, 2), kFields});
  PlanTiles{.bounds = bounds,
            .plan = plan,
            .tile_rows = tile_rows,
            .overhang = overhang,
            .owns_keys = side == Side::Keys}
      .launch(executor);
  return plan;
}

}  // namespace tlt::jit
