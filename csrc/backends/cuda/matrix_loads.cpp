#include "backends/cuda/matrix_loads.h"

#include <algorithm>

#include "analysis/vectors.h"
#include "backends/cuda/matrix_stores.h"
#include "ir/visit.h"

namespace tlt {
namespace {

bool feeds_mma(const std::string& fragment, const Kernel& kernel) {
  return std::ranges::any_of(find_all<Gemm>(kernel.body), [&](const Gemm* gemm) {
    return !gemm->plan->asynchronous && (gemm->a.buffer == fragment || gemm->b.buffer == fragment);
  });
}

/// Whether an element's index is that of its group's first register plus that of its place in the
/// group, for groups of `size` registers.
bool splits_at(const Layout& layout, int64_t size) {
  for (int i = 0; i < layout.rank(); ++i) {
    for (const auto& [axis, extent, stride] : layout.digits(i)) {
      const bool straddles = stride < size && size % (extent * stride) != 0;
      if (axis == Axis::Register && straddles && extent * stride % size != 0) return false;
    }
  }
  return layout.size(Axis::Register) % size == 0;
}

}  // namespace

std::optional<Block> lower_matrix_load(const Copy& copy, Threads& threads) {
  const Buffer& tile = threads.kernel.buffer(copy.source.buffer);
  const Buffer& fragment = threads.kernel.buffer(copy.target.buffer);
  if (tile.space != Space::Shared || tile.dtype() != fragment.dtype() ||
      !feeds_mma(fragment.name, threads.kernel))
    return std::nullopt;
  const Layout& layout = *fragment.layout;
  const int64_t in_word = 4 / size_in_bytes(tile.dtype());
  const int along = matrix_dimension(layout, tile.dtype());
  const Run run = shared_run(*tile.layout, tile.dtype(), copy.source);
  const bool transposed = run.dimension != along;
  if (along < 0 || run.width != 4 * in_word || (transposed && in_word != 2) ||
      !splits_at(layout, 2 * in_word) || layout.extent(0) * layout.extent(1) != fragment.elements())
    return std::nullopt;

  // Lane l names row l % 8 of matrix l / 8.
  const int64_t count = splits_at(layout, 4 * in_word) ? 4 : 2;
  const Expr lane = threads.lane.variable();
  Exprs own = threads.index_of(layout, lane / 8 % count * in_word).constant;
  own[1 - run.dimension] = own[1 - run.dimension] + lane % 8;
  return threads.unrolled(
      "v", layout.size(Axis::Register) / (count * in_word), [&](const Expr& v) -> Block {
        const Expr first = v * (count * in_word);
        SplitIndex row = warp_corner(threads, layout, first);
        row.thread = SplitIndex{row.thread, own}.sum();
        return {evaluate("load_matrices",
                         {address(fragment.name, first),
                          Threads::shared_address(tile, copy.source, layout, row)},
                         {count, transposed ? 1 : 0})};
      });
}

}  // namespace tlt
