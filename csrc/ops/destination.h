// Where PyTorch wants an operator's work to run.
#pragma once

#include <vector>

#include "jit/executor.h"
#include "ops/tensors.h"
#include "runtime/launcher.h"

namespace tlt::ops {

/// Launches on the device's current stream or PyTorch's thread pool, with workspaces from PyTorch's
/// allocator.
class DeviceExecutor final : public jit::Executor {
 public:
  /// Throws a UserError for a GPU that we do not support.
  explicit DeviceExecutor(const Place& place);

  [[nodiscard]] const jit::Device& device() const override { return device_; }
  void allocate(TensorArgument& workspace) override;
  void launch(const jit::Call& call) override;

 private:
  Place place_;
  jit::Device device_;
  runtime::Queue queue_;
  std::vector<Tensor> workspaces_;
};

}  // namespace tlt::ops
