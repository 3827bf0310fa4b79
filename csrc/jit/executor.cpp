#include "jit/executor.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace tlt::jit {

TensorArgument Executor::workspace(DType dtype, const std::array<int64_t, 4>& sizes, Rows rows) {
  TensorArgument tensor{.dtype = dtype, .rank = 4};
  std::ranges::copy(sizes, tensor.sizes.begin());
  int64_t stride = 1;
  for (int dimension = 3; dimension >= 0; --dimension) {
    tensor.strides[dimension] = stride;
    stride *= round_up(std::max<int64_t>(sizes[dimension], 1),
                       dimension == 3 && rows == Rows::Aligned ? 4 : 1);
  }
  allocate(tensor);
  return tensor;
}

}  // namespace tlt::jit
