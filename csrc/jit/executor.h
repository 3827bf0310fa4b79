// Where the calls of an operation go: to a device, or into a list for `inspect`.
#pragma once

#include "jit/call.h"
#include "jit/device.h"

namespace tlt::jit {

/// Whether each row of a workspace starts on 16 bytes.
enum class Rows : uint8_t { Packed, Aligned };

class Executor {
 public:
  virtual ~Executor() = default;

  [[nodiscard]] virtual const Device& device() const = 0;
  /// Sets the data of a workspace with this dtype, sizes and strides. It outlives the launches.
  virtual void allocate(TensorArgument& workspace) = 0;
  virtual void launch(const Call& call) = 0;

  /// Allocates one of 32-bit elements, with its last dimension innermost.
  TensorArgument workspace(DType dtype, const std::array<int64_t, 4>& sizes,
                           Rows rows = Rows::Packed);
};

}  // namespace tlt::jit
