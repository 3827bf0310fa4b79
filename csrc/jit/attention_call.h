// From attention's tensors to a call of kernels/attention.py.
#pragma once

#include "jit/call.h"
#include "jit/device.h"

namespace tlt::jit {

/// The shapes are those that the program declares. The last dimension of each result is packed.
struct AttentionOperands {
  TensorArgument q;
  TensorArgument k;
  TensorArgument v;
  TensorArgument out;
  TensorArgument maxima;
  TensorArgument sums;
  double scale = 1;
  bool causal = false;
};

/// The key does not depend on the number of keys, so decoding compiles once.
Call attention_call(AttentionOperands operands, const Device& device);

}  // namespace tlt::jit
