// Where PyTorch wants an operator's work to run.
#pragma once

#include <vector>

#include "jit/executor.h"
#include "ops/tensors.h"
#include "runtime/launcher.h"

namespace tlt::ops {

struct Destination {
  jit::Device device;
  runtime::Queue queue;  ///< The device's current stream, or PyTorch's thread pool.
};

/// Throws a UserError for a GPU that we do not support.
Destination destination_for(const Place& place);

/// Launches there, with workspaces from PyTorch's allocator.
class DeviceExecutor final : public jit::Executor {
 public:
  explicit DeviceExecutor(const Place& place)
      : place_(place), destination_(destination_for(place)) {}

  [[nodiscard]] const jit::Device& device() const override { return destination_.device; }
  void allocate(TensorArgument& workspace) override;
  void launch(const jit::Call& call) override;

 private:
  Place place_;
  Destination destination_;
  std::vector<Tensor> workspaces_;
};

}  // namespace tlt::ops
