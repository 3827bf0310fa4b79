#include "simulator/tensor_map.h"

#include <algorithm>

#include "simulator/shared_memory.h"
#include "support/error.h"

namespace tlt::simulator {

TensorMap::TensorMap(const ParameterPlan& parameter, const Arguments& arguments)
    : tensor_(parameter.index),
      dtype_(parameter.dtype),
      base_(static_cast<std::byte*>(arguments.tensors[parameter.index].data)),
      box_(parameter.map.box),
      swizzle_bytes_(parameter.map.swizzle_bytes) {
  byte_strides_[0] = size_in_bytes(dtype_);
  for (size_t d = 0; d < 4; ++d) {
    sizes_[d] = parameter.map.sizes[d].evaluate(arguments);
    if (d > 0) byte_strides_[d] = parameter.map.byte_strides[d - 1].evaluate(arguments);
  }
  try {
    check_box();
    if (std::ranges::count(sizes_, 0) == 0) check_tensor();
  } catch (const UserError& error) {
    fail("the tensor map of tensor ", tensor_, " is illegal: ", error.what());
  }
}

void TensorMap::check_box() const {
  for (const int extent : box_) {
    require(extent >= 1 && extent <= 256, "a box's extents are 1 to 256, not ", extent);
  }
  const int64_t row_bytes = box_[0] * byte_strides_[0];
  require(row_bytes % 16 == 0, "a box's rows are a multiple of 16 bytes, not ", row_bytes);
  if (swizzle_bytes_ == 0) return;
  require(swizzle_bytes_ == 32 || swizzle_bytes_ == 64 || swizzle_bytes_ == 128,
          "a swizzle is 32, 64 or 128 bytes wide, not ", swizzle_bytes_);
  // The driver accepts narrower rows too, but the manual does not say where they land.
  require(row_bytes == swizzle_bytes_, "a box's rows are as wide as its swizzle, ", swizzle_bytes_,
          " bytes, not ", row_bytes);
}

void TensorMap::check_tensor() const {
  require(base_ != nullptr && reinterpret_cast<uintptr_t>(base_) % 16 == 0,
          "its address is null or not a multiple of 16");
  for (const int64_t size : sizes_) {
    require(size >= 1 && size <= int64_t{1} << 32, "sizes are 1 to 2^32, not ", size);
  }
  for (const int64_t stride : std::span(byte_strides_).subspan(1)) {
    require(stride >= 0 && stride < int64_t{1} << 40 && stride % 16 == 0,
            "strides are multiples of 16 bytes below 2^40, not ", stride);
  }
}

Element TensorMap::element_to_add() const {
  if (is_half(dtype_)) return dtype_ == DType::Float16 ? Element::Float16 : Element::BFloat16;
  require(size_in_bytes(dtype_) == 4, "tma_add does not take ", dtype_);
  return is_float(dtype_) ? Element::Float32 : Element::Int32;
}

std::vector<TensorMap::Chunk> TensorMap::chunks(const TensorCopy& copy) const {
  const int64_t element_bytes = byte_strides_[0];
  const int64_t first_byte = copy.coordinates[0] * element_bytes;
  require(copy.element_bytes == element_bytes, "the tile's elements have ", copy.element_bytes,
          " bytes, and those of tensor ", tensor_, " have ", element_bytes);
  require(copy.address % 128 == 0, "misaligned: a box at shared byte ", copy.address,
          ", which is not a multiple of 128");
  require(first_byte % 16 == 0, "misaligned: a box starts ", first_byte,
          " bytes into a row, which is not a multiple of 16");

  std::vector<Chunk> result;
  uint32_t address = copy.address;
  for (int row = 0; row < box_[1] * box_[2] * box_[3]; ++row) {
    bool inside = true;
    int64_t row_offset = 0;
    for (int d = 1, rest = row; d < 4; rest /= box_[d++]) {
      const int64_t coordinate = int64_t{copy.coordinates[d]} + rest % box_[d];
      inside = inside && coordinate >= 0 && coordinate < sizes_[d];
      if (inside) row_offset += coordinate * byte_strides_[d];
    }
    for (int64_t byte = first_byte; byte < first_byte + box_[0] * element_bytes; byte += 16) {
      const int64_t left = inside && byte >= 0 ? sizes_[0] * element_bytes - byte : 0;
      const auto bytes = static_cast<uint32_t>(std::clamp<int64_t>(left, 0, kChunkBytes));
      result.push_back({bytes > 0 ? base_ + row_offset + byte : nullptr,
                        swizzled(address, std::max(swizzle_bytes_, 16)), bytes});
      address += kChunkBytes;
    }
  }
  return result;
}

}  // namespace tlt::simulator
