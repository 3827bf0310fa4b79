// Checking the arguments that the matrix products' operators share.
#pragma once

#include <optional>

#include "families/gemm/calls.h"
#include "ops/tensors.h"

namespace tlt::ops {

/// Collects a product's tensors. Each method throws a UserError that names the argument at fault.
class GemmInputs {
 public:
  using Name = jit::GemmOperands::Name;
  using DTypes = std::initializer_list<DType>;

  GemmInputs(const char* operator_name, const Tensor& a, const Tensor& b, DTypes dtypes);

  /// A second right operand.
  void add_up(const Tensor& up);
  /// A tensor that broadcasts to the result, if there is one. Its dtype is a's or one of `dtypes`.
  void add(Name name, const char* label, const std::optional<Tensor>& tensor, DTypes dtypes = {});
  /// A new tensor of the result's shape. Without `present` it is empty.
  Tensor add_result(Name name, DType dtype, bool present = true);

  [[nodiscard]] const Input& a() const { return *inputs_[Name::kA]; }
  void launch(const jit::Function* activation, bool fast_sums = false);

 private:
  const Input& keep(Name name, const char* label, const Tensor& tensor, DTypes dtypes);

  const char* operator_name_;
  std::array<std::optional<Input>, Name::kCount> inputs_;
  TensorArgument layout_;
  std::array<TensorArgument, 3> results_;
  size_t result_count_ = 0;
  jit::GemmOperands operands_;
};

}  // namespace tlt::ops
