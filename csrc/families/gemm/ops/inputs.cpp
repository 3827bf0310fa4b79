#include "families/gemm/ops/inputs.h"

#include <algorithm>

#include "ops/destination.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

using jit::size_from_end;

/// The contiguous (..., M, N) that a and b give. Throws a UserError if they give none.
TensorArgument product_layout(const Input& a, const Input& b) {
  b.require_same_kind_as(a);
  for (const Input* input : {&a, &b}) {
    require(input->rank >= 2, a.operator_name, ": ", input->name, " has shape ", input->shape(),
            ". Give it at least 2 dimensions; unsqueeze a vector.");
  }
  require(size_from_end(a, 1) == size_from_end(b, 2), a.operator_name, ": a has shape ", a.shape(),
          " and b has shape ", b.shape(),
          ". Give b as many rows as a has columns; pass a Linear's weight as weight.T.");

  TensorArgument out{.dtype = a.dtype, .rank = std::max(a.rank, b.rank)};
  out.sizes[out.rank - 1] = size_from_end(b, 1);
  out.sizes[out.rank - 2] = size_from_end(a, 2);
  for (int place = 3; place <= out.rank; ++place) {
    const int64_t in_a = size_from_end(a, place);
    const int64_t in_b = size_from_end(b, place);
    require(in_a == in_b || in_a == 1 || in_b == 1, a.operator_name, ": a has shape ", a.shape(),
            " and b has shape ", b.shape(), ". Give them batch dimensions that are equal or 1.");
    out.sizes[out.rank - place] = in_a == 1 ? in_b : in_a;
  }
  set_contiguous_strides(out);
  return out;
}

}  // namespace

GemmInputs::GemmInputs(const char* operator_name, const Tensor& a, const Tensor& b, DTypes dtypes)
    : operator_name_(operator_name) {
  const Input& left = keep(Name::kA, "a", a, dtypes);
  layout_ = product_layout(left, keep(Name::kB, "b", b, dtypes));
}

void GemmInputs::add_up(const Tensor& up) {
  const Input& input = keep(Name::kUp, "up", up, {});
  const Input& b = *inputs_[Name::kB];
  require(std::ranges::equal(input.used_sizes(), b.used_sizes()), operator_name_, ": up has shape ",
          input.shape(), " and b has shape ", b.shape(), ". Give them one shape.");
}

void GemmInputs::add(Name name, const char* label, const std::optional<Tensor>& tensor,
                     DTypes dtypes) {
  if (!tensor) return;
  const Input& input = keep(name, label, *tensor, dtypes);
  bool broadcasts = input.rank <= layout_.rank;
  for (int place = 1; place <= input.rank; ++place) {
    const int64_t size = size_from_end(input, place);
    broadcasts &= size == 1 || size == size_from_end(layout_, place);
  }
  require(broadcasts, operator_name_, ": ", label, " has shape ", input.shape(),
          " and the product has shape ", Shape{layout_.used_sizes()}, ". Give ", label,
          " a shape that broadcasts to the product's, such as (", size_from_end(layout_, 1), ",).");
}

Tensor GemmInputs::add_result(Name name, DType dtype, bool present) {
  TensorArgument& result = results_.at(result_count_++);
  result = present ? layout_ : TensorArgument{.rank = 1, .strides = {1}};
  result.dtype = dtype;
  if (present) operands_.tensors[name] = &result;
  return allocate(result, a().place);
}

void GemmInputs::launch(const jit::Function* activation, bool fast_sums) {
  if (layout_.is_empty()) return;
  operands_.activation = activation;
  operands_.fast_sums = fast_sums;
  DeviceExecutor executor(a().place);
  jit::GemmCalls(operands_).launch(executor);
}

const Input& GemmInputs::keep(Name name, const char* label, const Tensor& tensor, DTypes dtypes) {
  const bool like_a = dtypes.size() == 0;
  const Input& input = like_a ? inputs_[name].emplace(operator_name_, label, tensor)
                              : inputs_[name].emplace(operator_name_, label, tensor, dtypes);
  like_a ? input.require_same_kind_as(a()) : input.require_same_place_as(a());
  operands_.tensors[name] = &input;
  return input;
}

}  // namespace tlt::ops
