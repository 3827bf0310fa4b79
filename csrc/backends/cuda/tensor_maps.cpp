#include "backends/cuda/tensor_maps.h"

#include <algorithm>

#include "analysis/bounds.h"
#include "layout/standard.h"

namespace tlt {

TensorView::TensorView(Kernel& kernel, const Region& region, const Buffer& tile, int64_t rows)
    : region_(region) {
  const Buffer& tensor = kernel.buffer(region.buffer);
  const std::vector<int> dimensions = region.dimensions();
  const int contiguous = contiguous_dimension(tensor, region);
  order_ = {dimensions[contiguous], dimensions[1 - contiguous]};
  const std::vector<int> folded = folded_dimensions(tensor, region, 4).value();
  for (int i = tensor.rank() - 1; i >= 0; --i) {
    if (std::ranges::count(folded, i) > 0) {
      Expr& next = region_.ranges[i + 1].start;
      next = next + region.ranges[i].start * tensor.sizes[i + 1];
    } else if (!region.ranges[i].extent) {
      order_.push_back(i);
    }
  }
  const int64_t columns = panel_of(*tile.layout).width;
  const bool swizzles = tile.layout->swizzle().phases > 1;
  TensorMap wanted{"",
                   tensor.name,
                   order_,
                   {columns, rows},
                   swizzles ? columns * size_in_bytes(tensor.dtype()) : 0};
  wanted.box.resize(order_.size(), 1);

  const bool exists = std::ranges::any_of(kernel.maps, [&](const TensorMap& map) {
    wanted.name = map.name;
    return map == wanted;
  });
  if (!exists) {
    wanted.name = kernel.fresh_name(tensor.name + "_map");
    kernel.maps.push_back(wanted);
  }
  map_ = variable(wanted.name, DType::Handle);
}

Exprs TensorView::coordinates(const Exprs& corner) const {
  const Exprs index = region_.indices(corner);
  Exprs result(4, 0);
  for (size_t i = 0; i < order_.size(); ++i) result[i] = cast(index[order_[i]], DType::Int32);
  return result;
}

}  // namespace tlt
