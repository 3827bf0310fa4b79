#include "jit/executor.h"

#include "jit/tensor_class.h"

namespace tlt::jit {

Operand Executor::workspace(DType dtype, std::initializer_list<int64_t> sizes, Rows rows) {
  TensorArgument tensor{.dtype = dtype, .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, tensor.sizes.begin());
  const int64_t vector = rows == Rows::Aligned ? 16 / size_in_bytes(dtype) : 1;
  int64_t stride = 1;
  for (int dimension = tensor.rank - 1; dimension >= 0; --dimension) {
    tensor.strides[dimension] = stride;
    stride = round_up(stride * std::max<int64_t>(tensor.sizes[dimension], 1), vector);
  }
  allocate(tensor);
  if (rows == Rows::Packed) return tensor;
  Operand aligned = classified_row_major(tensor);
  aligned.known.whole_vectors = false;  // The rows' length may change from call to call.
  return aligned;
}

}  // namespace tlt::jit
