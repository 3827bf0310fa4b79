#include "backends/cuda/quad_stores.h"

#include "analysis/bounds.h"
#include "analysis/vectors.h"
#include "backends/cuda/matrices.h"
#include "ir/gathers.h"
#include "lowering/lower.h"

namespace tlt {

std::optional<Block> lower_quad_store(const Copy& copy, Threads& threads) {
  constexpr int64_t kVector = 8;  // Elements.
  const Buffer& fragment = threads.kernel.buffer(copy.source.buffer);
  const Buffer tensor = cut_at_ends(threads.kernel.buffer(copy.target.buffer), copy.target);
  if (!is_half(tensor.dtype()) || copy.atomic || is_gathered(copy.target)) return std::nullopt;
  const int64_t columns = columns_of_warp(fragment, threads.warps);
  const std::vector<int> dimensions = copy.target.dimensions();
  const Run run = global_run(tensor, copy.target);
  if (columns == 0 || columns % (4 * kVector) != 0 || column_dimension(fragment) != 1 ||
      run.dimension != 1 || run.width != kVector ||
      !tensor.sizes[dimensions[1]].is_multiple_of(kVector))
    return std::nullopt;

  const Layout& layout = *fragment.layout;
  const Expr lane = threads.lane.variable();
  const Buffer& vector = threads.add_registers("vector", tensor.dtype(), kVector);
  const Expr registers = address(vector.name, 0);
  return threads.unrolled("v", layout.size(Axis::Register) / kVector, [&](const Expr& v) {
    // Sixteen registers hold 32 columns of two rows, which take turns pair by pair.
    const Expr first = v / 2 * 16 + v % 2 * 2;
    Block block = assign_registers(threads, vector, 0, kVector, [&](const Expr& i) {
      return load(fragment.name, fragment.dtype(), {first + i / 2 * 4 + i % 2});
    });
    SplitIndex within = warp_corner(threads, layout, first);
    within.thread = SplitIndex{within.thread, {lane / 4, lane % 4 * kVector}}.sum();
    const Exprs index = copy.target.indices(within.sum());
    // NVRTC splits the vectors unless they lie at constant distances from one address.
    Expr offset = tensor_offset(tensor, copy.target.indices(within.thread));
    for (const int i : {0, 1})
      offset = offset + cast(within.constant[i], DType::Int64) * tensor.strides[dimensions[i]];
    const Expr place = address(tensor.name, offset);
    append(block,
           {evaluate("transpose_quad", {registers, lane}),
            evaluate("store_global", {place, registers, in_range(tensor, index)}, {kVector})});
    return block;
  });
}

}  // namespace tlt
