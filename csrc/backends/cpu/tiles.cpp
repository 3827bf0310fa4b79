#include "backends/cpu/tiles.h"

#include <utility>

#include "analysis/bounds.h"
#include "support/arithmetic.h"

namespace tlt::cpu {
namespace {

int64_t padded(const Buffer& tile, int64_t row) {
  const int64_t line = kCacheLine / size_in_bytes(tile.dtype());
  return row % (2 * line) == 0 ? row + line : row;
}

}  // namespace

DType widened(DType type) {
  if (is_narrow_float(type)) return DType::Float32;
  return size_in_bytes(type) < 4 ? DType::Int32 : type;
}

void lay_out(Buffer& tile, int inner, int64_t multiple) {
  const std::vector<int64_t> shape = tile.shape();
  const int64_t row = round_up(shape[inner], multiple);
  std::vector<Digits> digits(shape.size());
  digits[inner] = {{Axis::Offset, row, 1}};
  int64_t stride = padded(tile, row);
  for (int dimension = tile.rank() - 1; dimension >= 0; --dimension) {
    if (dimension == inner) continue;
    digits[dimension] = {{Axis::Offset, shape[dimension], stride}};
    stride *= shape[dimension];
  }
  tile.layout = Layout(std::move(digits));
}

bool holds_pairs(const Buffer& tile) {
  return tile.space == Space::Shared && tile.layout && tile.dtype() == DType::BFloat16;
}

void interleave(Buffer& tile, int depth_dimension, int64_t multiple) {
  const std::vector<int64_t> shape = tile.shape();
  const int64_t pairs = round_up(shape[1 - depth_dimension], multiple);
  std::vector<Digits> digits(2, {{Axis::Offset, pairs, 2}});
  digits[depth_dimension] = {{Axis::Offset, 2, 1},
                             {Axis::Offset, shape[depth_dimension] / 2, padded(tile, 2 * pairs)}};
  tile.layout = Layout(std::move(digits));
}

int interleaved_dimension(const Buffer& tile) {
  if (!holds_pairs(tile)) return -1;
  return tile.layout->digits(0).size() == 2 ? 0 : tile.layout->digits(1).size() == 2 ? 1 : -1;
}

Expr stride_of(const Buffer& buffer, int dimension) {
  if (buffer.space == Space::Global) return buffer.strides[dimension];
  if (dimension == interleaved_dimension(buffer))
    return buffer.layout->digits(dimension).back().stride / 2;
  if (buffer.layout) {
    const Digits& digits = buffer.layout->digits(dimension);
    return digits.empty() ? 0 : digits.front().stride;
  }
  Expr stride = buffer.sizes[dimension].is(1) ? 0 : 1;
  for (int later = dimension + 1; later < buffer.rank(); ++later) {
    stride = stride * buffer.sizes[later];
  }
  return stride;
}

Expr offset_of(const Buffer& buffer, const Exprs& indices) {
  if (buffer.space == Space::Global) return tensor_offset(buffer, indices);
  Expr offset = 0;
  for (int i = 0; i < buffer.rank(); ++i) offset = offset + indices[i] * stride_of(buffer, i);
  return offset;
}

int inner_dimension(const Kernel& kernel, const Region& region) {
  if (const int depth = interleaved_dimension(kernel.buffer(region.buffer)); depth >= 0)
    return 1 - depth;
  const std::vector<int> dimensions = region.dimensions();
  for (int i = static_cast<int>(dimensions.size()) - 1; i >= 0; --i) {
    if (stride_of(kernel.buffer(region.buffer), dimensions[i]).is(1)) return i;
  }
  return -1;
}

Stmt store_to(const Kernel& kernel, const Region& region, const Exprs& within, const Expr& value) {
  return {Store{region.buffer, region.indices(within), cast(value, kernel.dtype(region))}};
}

Stmt for_each_element(Kernel& kernel, const std::vector<int64_t>& shape,
                      const std::function<Stmt(const Exprs&)>& body) {
  Parallel loop;
  Exprs indices;
  for (const int64_t extent : shape) {
    if (extent > 1) loop.indices.push_back({kernel.fresh_name("e"), extent});
    indices.push_back(extent > 1 ? loop.indices.back().variable() : 0);
  }
  if (loop.indices.empty()) return body(indices);
  loop.body = {body(indices)};
  return {std::move(loop)};
}

Block for_each_step(Kernel& kernel, const std::string& hint, const Expr& start, const Expr& end,
                    const std::function<Block(const Expr&)>& body) {
  if ((end - start).is(0)) return {};
  if ((end - start).is(1)) return body(start);
  For loop{kernel.fresh_name(hint), start, end};
  loop.body = body(loop.variable());
  return {{std::move(loop)}};
}

}  // namespace tlt::cpu
