#include "jit/tensor_class.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace tlt::jit {
namespace {

constexpr int kVectorBytes = 16;

int find_unit_dimension(const TensorArgument& tensor) {
  const int last = tensor.rank - 1;
  // A stride of 1 means more where there is something to step over.
  for (const bool must_step : {true, false}) {
    for (const int dimension : {last, last - 1}) {
      if (dimension >= 0 && tensor.strides[dimension] == 1 &&
          (!must_step || tensor.sizes[dimension] > 1)) {
        return dimension;
      }
    }
  }
  return last >= 0 && tensor.sizes[last] <= 1 ? last : -1;
}

bool has_short_strides(const TensorArgument& tensor) {
  const int64_t limit = TensorClass::kShortStrideBytes / size_in_bytes(tensor.dtype);
  for (int dimension = std::max(0, tensor.rank - 2); dimension < tensor.rank; ++dimension) {
    if (tensor.strides[dimension] >= limit) return false;
  }
  return true;
}

TensorClass classify_along(TensorArgument& tensor, int unit_dimension) {
  const int64_t vector = kVectorBytes / size_in_bytes(tensor.dtype);
  const int64_t row = tensor.sizes[unit_dimension];
  bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % kVectorBytes == 0;
  for (int dimension = 0; dimension < tensor.rank; ++dimension) {
    int64_t& stride = tensor.strides[dimension];
    if (dimension == unit_dimension) {
      stride = 1;
      continue;
    }
    // Pretend that more rows follow: padded ones if the stride suggests so, else packed ones.
    if (tensor.sizes[dimension] <= 1) stride = stride % vector == 0 ? round_up(row, vector) : row;
    aligned &= stride % vector == 0;
  }
  return {.unit_dimension = static_cast<int8_t>(unit_dimension),
          .aligned = aligned,
          .whole_vectors = aligned && row % vector == 0,
          .short_strides = has_short_strides(tensor)};
}

}  // namespace

TensorClass classify(TensorArgument& tensor) {
  const int unit_dimension = find_unit_dimension(tensor);
  return unit_dimension < 0 ? TensorClass{.short_strides = has_short_strides(tensor)}
                            : classify_along(tensor, unit_dimension);
}

Operand classified_row_major(TensorArgument tensor) {
  const TensorClass known = classify_along(tensor, tensor.rank - 1);
  return {tensor, known};
}

}  // namespace tlt::jit
