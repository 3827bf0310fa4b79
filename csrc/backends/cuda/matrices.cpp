#include "backends/cuda/matrices.h"

#include <algorithm>

#include "analysis/vectors.h"
#include "lowering/lower.h"

namespace tlt {
namespace {

bool is_operand(const std::string& fragment, bool of_wgmma, const Kernel& kernel) {
  return std::ranges::any_of(find_all<Gemm>(kernel.body), [&](const Gemm* gemm) {
    return gemm->plan->asynchronous == of_wgmma &&
           (gemm->a.buffer == fragment || gemm->b.buffer == fragment);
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

int column_dimension(const Buffer& fragment) {
  return fragment.layout->run(0, Axis::Register) > 1 ? 0 : 1;
}

int64_t columns_of_warp(const Buffer& fragment, int warps) {
  const Layout& layout = *fragment.layout;
  if (layout.rank() != 2) return 0;
  const Digits& rows = layout.digits(1 - column_dimension(fragment));
  const Digits& columns = layout.digits(column_dimension(fragment));
  if (rows.size() < 2 || columns.size() < 3) return 0;
  const bool is_accumulator =
      rows[0] == Digit{Axis::Lane, 8, 4} && rows[1] == Digit{Axis::Register, 2, 2} &&
      columns[0] == Digit{Axis::Register, 2, 1} && columns[1] == Digit{Axis::Lane, 4, 1} &&
      columns[2].axis == Axis::Register && columns[2].stride == 4;
  const bool exact = layout.size(Axis::Register) * 32 * warps == fragment.elements() &&
                     layout.extent(0) * layout.extent(1) == fragment.elements();
  return is_accumulator && exact ? 8 * columns[2].extent : 0;
}

SplitIndex warp_corner(const Threads& threads, const Layout& layout, const Expr& register_index) {
  SplitIndex corner = threads.index_of(layout, register_index);
  for (Expr& each : corner.thread) each = substitute(each, {{threads.lane.name, 0}});
  return corner;
}

Exprs matrix_row(const Expr& lane, bool transposed) {
  if (transposed) return {lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8};
  return {lane % 16, lane / 16 * 8};
}

std::optional<Block> lower_matrix_store(const Copy& copy, Threads& threads) {
  constexpr int64_t kElements = 8;  // Of each thread, and of each row of a matrix.
  const Buffer& fragment = threads.kernel.buffer(copy.source.buffer);
  const Buffer& tile = threads.kernel.buffer(copy.target.buffer);
  if (tile.space != Space::Shared || !is_half(tile.dtype()) || copy.target != tile.whole())
    return std::nullopt;
  const int64_t columns = columns_of_warp(fragment, threads.warps);
  const Run run = shared_run(*tile.layout, tile.dtype(), copy.target);
  if (columns == 0 || columns % 16 != 0 || run.width != kElements) return std::nullopt;
  const bool transposed = run.dimension != column_dimension(fragment);
  Exprs own = matrix_row(threads.lane.variable(), transposed);
  if (run.dimension == 0) std::swap(own[0], own[1]);

  const Layout& layout = *fragment.layout;
  const Buffer& vector = threads.add_registers("vector", tile.dtype(), kElements);
  return threads.unrolled("v", layout.size(Axis::Register) / kElements, [&](const Expr& v) {
    Block block = assign_registers(threads, vector, 0, kElements, [&](const Expr& i) {
      return load(fragment.name, fragment.dtype(), {v * kElements + i});
    });
    SplitIndex row = warp_corner(threads, layout, v * kElements);
    row.thread = SplitIndex{row.thread, own}.sum();
    block.push_back(
        evaluate("store_matrices",
                 {Threads::shared_address(tile, copy.target, layout, row), address(vector.name, 0)},
                 {transposed ? 1 : 0}));
    return block;
  });
}

std::optional<Block> lower_matrix_load(const Copy& copy, Threads& threads) {
  const Buffer& tile = threads.kernel.buffer(copy.source.buffer);
  const Buffer& fragment = threads.kernel.buffer(copy.target.buffer);
  const bool is_streamed = tile.ring > 0 && is_half(tile.dtype()) && fragment.rank() == 2 &&
                           !is_operand(fragment.name, true, threads.kernel);
  if (tile.space != Space::Shared || tile.dtype() != fragment.dtype() ||
      !(is_streamed || is_operand(fragment.name, false, threads.kernel)))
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
