// Sequences that follow one another in one tensor, and the plans by which blocks find their tiles.
#pragma once

#include "jit/executor.h"

namespace tlt::jit {

struct PackedBatch {
  /// int32, with one more entry than there are sequences. The device checks them.
  TensorArgument query_offsets;
  TensorArgument key_offsets;
  int64_t longest_query = 0;  ///< Only guides the choice of tiles.

  [[nodiscard]] int64_t sequences() const { return query_offsets.sizes[0] - 1; }
  /// With the two that stand for the tensors' unused ends.
  [[nodiscard]] int64_t planned_sequences() const { return sequences() + 2; }
};

/// Where the keys of a packed batch lie, if they are in pages.
struct PagedKeys {
  TensorArgument table{};
  int64_t page_size = 0;
  int64_t pages = 0;  ///< That exist.
  int64_t reach = 0;  ///< The most keys that a query sees before its own place.
};

/// Launches kernels/bound_sequences.py once, and kernels/plan_tiles.py for each plan.
class TilePlanner {
 public:
  enum class Side : uint8_t { Queries, Keys };

  TilePlanner(const PackedBatch& batch, int64_t query_rows, int64_t key_rows, Executor& executor,
              const PagedKeys& paged = {});

  /// For blocks that own `tile_rows` rows. Their tiles also cover `overhang` after each sequence.
  Operand plan(Side side, int64_t tile_rows, int64_t overhang = 0);

 private:
  int64_t sequences_;
  std::array<int64_t, 2> rows_;
  Executor& executor_;
  TensorArgument bounds_;
};

}  // namespace tlt::jit
