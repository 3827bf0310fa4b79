#include "jit/tensor_class.h"

#include <algorithm>

#include "runtime/staging.h"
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

int64_t address_of(const TensorArgument& tensor) { return reinterpret_cast<intptr_t>(tensor.data); }

/// The bytes that a tensor spans along the dimensions whose strides are no multiple of `period`.
int64_t bytes_within(const TensorArgument& tensor, int64_t period) {
  const int64_t element = size_in_bytes(tensor.dtype);
  int64_t bytes = element;
  for (int i = 0; i < tensor.rank; ++i) {
    const int64_t stride = tensor.strides[i] * element;
    if (stride % period != 0) bytes += (tensor.sizes[i] - 1) * stride;
  }
  return bytes;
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

bool may_share_bytes(const TensorArgument& a, const TensorArgument& b) {
  const int64_t gap = address_of(b) - address_of(a);
  const auto bytes_of_a = static_cast<int64_t>(runtime::bytes_spanned(a));
  const auto bytes_of_b = static_cast<int64_t>(runtime::bytes_spanned(b));
  if (bytes_of_a == 0 || bytes_of_b == 0 || gap >= bytes_of_a || -gap >= bytes_of_b) return false;
  // Both may repeat with one of the strides, and keep to different parts of each repetition.
  return std::ranges::none_of(a.used_strides(), [&](int64_t stride) {
    const int64_t period = stride * size_in_bytes(a.dtype);
    if (period == 0) return false;
    const int64_t start = floor_mod(gap, period);
    return bytes_within(a, period) <= start && start + bytes_within(b, period) <= period;
  });
}

bool are_same_view(const TensorArgument& a, const TensorArgument& b) {
  return a.data == b.data && a.dtype == b.dtype &&
         std::ranges::equal(a.used_sizes(), b.used_sizes()) &&
         std::ranges::equal(a.used_strides(), b.used_strides());
}

void note_overlaps(std::span<const TensorArgument> tensors, const std::bitset<kMaxTensors>& written,
                   std::span<TensorClass> classes) {
  for (size_t late = 0; late < tensors.size(); ++late) {
    const auto own = static_cast<int8_t>(late + 1);
    for (size_t early = 0; early < late; ++early) {
      if (!(written[early] || written[late]) || !may_share_bytes(tensors[early], tensors[late]))
        continue;
      // The later tensor joins the earlier one's group to its own.
      const int8_t joined = classes[early].memory;
      for (TensorClass& each : classes) {
        if (joined > 0 && each.memory == joined) each.memory = own;
      }
      classes[early].memory = classes[late].memory = own;
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (classes[i].memory == 0) continue;
    while (!are_same_view(tensors[classes[i].view], tensors[i])) ++classes[i].view;
  }
}

}  // namespace tlt::jit
