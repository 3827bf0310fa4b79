#include "jit/packed_batch.h"

#include "support/arithmetic.h"
#include "support/embedded.h"

namespace tlt::jit {
namespace {

constexpr int64_t kFields = 7;  // As in kernels/sequences.py.

TensorArgument workspace_matrix(Executor& executor, DType dtype, int64_t rows, int64_t columns) {
  TensorArgument matrix = executor.workspace(dtype, {rows, columns, 1, 1});
  matrix.rank = 2;
  return matrix;
}

}  // namespace

TilePlanner::TilePlanner(const PackedBatch& batch, int64_t query_rows, int64_t key_rows,
                         Executor& executor, const PagedKeys& paged)
    : sequences_(batch.planned_sequences()),
      rows_{query_rows, key_rows},
      executor_(executor),
      bounds_(workspace_matrix(executor, DType::Int32, 2, sequences_ + 1)) {
  static const Program program{"bound_sequences", embedded_program("bound_sequences.tile")};
  Call call(program);
  for (const TensorArgument& tensor :
       {batch.query_offsets, batch.key_offsets, bounds_, paged.table})
    call.add_tensor(tensor, {});
  for (const int64_t value : {query_rows, key_rows, paged.page_size, paged.pages, paged.reach})
    call.add_scalar({.integer = value});
  executor.launch(call);
}

TensorArgument TilePlanner::plan(Side side, int64_t tile_rows, int64_t overhang) {
  static const Program program{"plan_tiles", embedded_program("plan_tiles.tile")};
  const int64_t most_rows =
      rows_.at(static_cast<int>(side)) + sequences_ * (overhang + tile_rows - 1);
  const TensorArgument plan =
      workspace_matrix(executor_, DType::Int32, round_up(most_rows / tile_rows, 2), kFields);
  Call call(program);
  call.add_tensor(bounds_, {});
  call.add_tensor(plan, {});
  call.add_scalar({.integer = tile_rows});
  call.add_scalar({.integer = overhang});
  call.bind("owns_keys", side == Side::Keys);
  executor_.launch(call);
  return plan;
}

}  // namespace tlt::jit
