// A launch's parameters, in the form that CUDA, HIP and our CPU kernels share.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "support/plan.h"

namespace tlt::runtime {

/// A TMA descriptor. Only the CUDA driver knows its contents.
struct alignas(128) TensorMap {
  std::array<std::byte, 128> bytes;
};

using EncodeTensorMap = void (*)(TensorMap&, const ParameterPlan&, const Arguments&);

/// Evaluates a kernel's parameters for one call, without allocating.
class Parameters {
 public:
  /// Throws a UserError where a value does not fit its parameter's type.
  Parameters(const KernelPlan& kernel, const Arguments& arguments,
             EncodeTensorMap encode = nullptr);
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  /// The address of each parameter's value.
  [[nodiscard]] void** addresses() { return addresses_.data(); }

 private:
  static constexpr size_t kMaxParameters = 128;
  static constexpr size_t kMaxTensorMaps = 24;

  /// A narrower integer is the first bytes of `integer`: every supported host is little-endian.
  union Value {
    void* pointer;
    int64_t integer;
    float real;
  };

  std::array<TensorMap, kMaxTensorMaps> maps_;
  std::array<Value, kMaxParameters> values_;
  std::array<void*, kMaxParameters> addresses_;
};

}  // namespace tlt::runtime
