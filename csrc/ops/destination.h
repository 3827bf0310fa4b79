// Where PyTorch wants an operator's work to run.
#pragma once

#include "jit/device.h"
#include "ops/tensors.h"
#include "runtime/launcher.h"

namespace tlt::ops {

struct Destination {
  jit::Device device;
  runtime::Queue queue;  ///< The device's current stream, or PyTorch's thread pool.
};

/// Throws a UserError for a GPU that we do not support.
Destination destination_for(const Place& place);

}  // namespace tlt::ops
