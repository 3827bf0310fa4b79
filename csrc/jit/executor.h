// Where the calls of an operation go: to a device, or in tests to a list.
#pragma once

#include <algorithm>

#include "jit/call.h"
#include "jit/device.h"
#include "support/arithmetic.h"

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

  /// Allocates one, with its last dimension innermost.
  Operand workspace(DType dtype, std::initializer_list<int64_t> sizes, Rows rows = Rows::Packed);
};

// The IR's functions, for the sizes of the workspaces that a program declares.
inline constexpr auto ceildiv = ceil_div;
constexpr int64_t select(bool condition, int64_t a, int64_t b) { return condition ? a : b; }
constexpr int64_t min(int64_t a, int64_t b) { return std::min(a, b); }
constexpr int64_t max(int64_t a, int64_t b) { return std::max(a, b); }

}  // namespace tlt::jit
