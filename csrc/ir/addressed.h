// Tensors that a kernel reaches by address. Such a tensor has no argument: it starts at the address
// `offset`, and its first dimensions step through all of memory, so that its elements overlap.
//
//     tensor memory: float16[134217728, 67108864, 64, 32] strides [536870912, 8, 32, 1] offset 4096
//
// Here `memory[high, low, i, j]` is an element of the matrix at 4096 + high * 2^30 + low * 16.
#pragma once

#include "ir/program.h"

namespace tlt {

inline bool is_addressed(const Buffer& tensor) {
  return tensor.space == Space::Global && tensor.offset >= 0;
}

}  // namespace tlt
