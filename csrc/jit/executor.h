// Where the calls of an operation go: to a device, or into a list for `inspect`.
#pragma once

#include "jit/call.h"
#include "jit/device.h"

namespace tlt::jit {

class Executor {
 public:
  virtual ~Executor() = default;

  [[nodiscard]] virtual const Device& device() const = 0;
  /// Sets the data of a workspace with this dtype, sizes and strides. It outlives the launches.
  virtual void allocate(TensorArgument& workspace) = 0;
  virtual void launch(const Call& call) = 0;
};

}  // namespace tlt::jit
