#include "jit/overlaps.h"

#include <algorithm>

#include "runtime/staging.h"
#include "support/arithmetic.h"

namespace tlt::jit {
namespace {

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
