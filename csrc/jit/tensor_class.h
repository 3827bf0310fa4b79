// Finding a tensor's class: what a kernel may assume about its place in memory.
//
// A dimension of size 1 can have any stride, and PyTorch leaves accidental ones there. These
// functions rewrite such strides so that the class holds of them too. One row of a matrix then has
// the class of the matrix, and shares its kernel.
#pragma once

#include <bitset>

#include "jit/call.h"

namespace tlt::jit {

/// The class of a matrix or a batch of them. Either of the last two dimensions may be the unit one.
TensorClass classify(TensorArgument& tensor);

inline Operand classified(TensorArgument tensor) {
  const TensorClass known = classify(tensor);
  return {tensor, known};
}

/// The same for a tensor whose last dimension has a stride of 1, such as one that we allocated.
Operand classified_row_major(TensorArgument tensor);

/// Whether a kernel can move the tensor in 16-byte pieces.
constexpr bool is_vectorizable(const TensorClass& tensor_class) {
  return tensor_class.aligned && tensor_class.unit_dimension >= 0;
}

// A caller may pass one tensor twice, or views that overlap.

/// False only if no byte is in both. It sees that columns of one matrix are apart.
bool may_share_bytes(const TensorArgument& a, const TensorArgument& b);

/// Whether equal indices name the same element in both.
bool are_same_view(const TensorArgument& a, const TensorArgument& b);

/// Sets `memory` and `view` in the classes of tensors that overlap one which is written.
void note_overlaps(std::span<const TensorArgument> tensors, const std::bitset<kMaxTensors>& written,
                   std::span<TensorClass> classes);

}  // namespace tlt::jit
