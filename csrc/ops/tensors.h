// PyTorch's tensors as the runtime sees them. Only LibTorch's stable ABI is used.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <span>
#include <string>

#include "support/error.h"
#include "support/plan.h"

namespace tlt::ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using DTypes = std::initializer_list<DType>;

inline constexpr DTypes kFloats{DType::Float16, DType::BFloat16, DType::Float32};

/// The CPU, or a GPU. PyTorch calls AMD's GPUs "cuda" too.
struct Place {
  bool is_gpu = false;
  int index = -1;

  bool operator==(const Place&) const = default;
};

/// Prints as "(2, 8, 64)".
struct Shape {
  std::span<const int64_t> sizes;
};

std::string to_text(const Place& place);
std::string to_text(const Shape& shape);

/// An operator's input, with the names that errors call it by.
struct Input : TensorArgument {
  /// Throws a UserError unless the tensor's dtype, device, rank and sizes suit our kernels.
  Input(const char* operator_name, const char* name, const Tensor& tensor, DTypes dtypes = kFloats);

  /// Another input of this operator, which must be on the same device.
  [[nodiscard]] Input sibling(const char* label, const Tensor& tensor, DTypes dtypes) const;

  /// Throw a UserError unless the two have one device, and for the second, one dtype too.
  void require_same_place_as(const Input& other) const;
  void require_same_kind_as(const Input& other) const;

  /// Unless it `fits`, throws a UserError that gives this input's shape, and then the `remedy`.
  void require_shape(bool fits, const auto&... remedy) const {
    if (!fits) fail(operator_name, ": ", name, " has shape ", shape(), remedy...);
  }

  [[nodiscard]] Shape shape() const { return {used_sizes()}; }

  const char* operator_name;
  const char* name;
  Place place;
};

/// An input that must be on `first`'s device and have one of `dtypes`, and `shape`: -1 is any size.
Input checked_input(const Input& first, const char* name, const Tensor& tensor, DTypes dtypes,
                    std::initializer_list<int64_t> shape, const char* dimensions);

/// Takes the string over. Until PyTorch 2.14, the stable ABI's own conversion leaks a copy of it.
std::string take_string(StringHandle handle);

/// Sets the strides that pack a tensor densely, with the last dimension innermost.
void set_contiguous_strides(TensorArgument& tensor);

/// An uninitialised tensor with the dtype, sizes and strides of `layout`, whose data this sets.
/// While this thread warms, it holds NaN.
Tensor allocate(TensorArgument& layout, const Place& place);

}  // namespace tlt::ops
