// torch.ops.tilelang.gemm.
#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "jit/gemm_calls.h"
#include "ops/destination.h"
#include "ops/tensors.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

using jit::size_from_end;

constexpr const char* kName = "gemm";

/// The contiguous (..., M, N) that a and b give. Throws a UserError if they give none.
TensorArgument product_layout(const Input& a, const Input& b) {
  b.require_same_kind_as(a);
  for (const Input* input : {&a, &b}) {
    require(input->rank >= 2, kName, ": ", input->name, " has shape ", input->shape(),
            ". Give it at least 2 dimensions; unsqueeze a vector.");
  }
  require(size_from_end(a, 1) == size_from_end(b, 2), kName, ": a has shape ", a.shape(),
          " and b has shape ", b.shape(),
          ". Give b as many rows as a has columns; pass a Linear's weight as weight.T.");

  TensorArgument out{.dtype = a.dtype, .rank = std::max(a.rank, b.rank)};
  out.sizes[out.rank - 1] = size_from_end(b, 1);
  out.sizes[out.rank - 2] = size_from_end(a, 2);
  for (int place = 3; place <= out.rank; ++place) {
    const int64_t in_a = size_from_end(a, place);
    const int64_t in_b = size_from_end(b, place);
    require(in_a == in_b || in_a == 1 || in_b == 1, kName, ": a has shape ", a.shape(),
            " and b has shape ", b.shape(), ". Give them batch dimensions that are equal or 1.");
    out.sizes[out.rank - place] = in_a == 1 ? in_b : in_a;
  }
  set_contiguous_strides(out);
  return out;
}

void check_bias(const Input& bias, const Input& a, const TensorArgument& out) {
  bias.require_same_kind_as(a);
  bool broadcasts = bias.rank <= out.rank;
  for (int place = 1; place <= bias.rank; ++place) {
    const int64_t size = size_from_end(bias, place);
    broadcasts &= size == 1 || size == size_from_end(out, place);
  }
  require(broadcasts, kName, ": bias has shape ", bias.shape(), " and the product has shape ",
          Shape{std::span(out.sizes).first(out.rank)},
          ". Give bias a shape that broadcasts to the product's, such as (", size_from_end(out, 1),
          ",).");
}

Tensor gemm(const Tensor& a_tensor, const Tensor& b_tensor,
            const std::optional<Tensor>& bias_tensor) {
  const Input a(kName, "a", a_tensor);
  const Input b(kName, "b", b_tensor);
  TensorArgument out = product_layout(a, b);
  std::optional<Input> bias;
  if (bias_tensor) check_bias(bias.emplace(kName, "bias", *bias_tensor), a, out);

  Tensor result = allocate(out, a.place);
  if (is_empty(out)) return result;
  DeviceExecutor executor(a.place);
  jit::GemmCalls(a, b, bias, out).launch(executor);
  return result;
}

// Exported programs hold this schema, so it only ever grows at its end.
STABLE_TORCH_LIBRARY_FRAGMENT(tilelang, library) {
  library.def("gemm(Tensor a, Tensor b, Tensor? bias=None) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(tilelang, CPU, library) { library.impl("gemm", TORCH_BOX(&gemm)); }
STABLE_TORCH_LIBRARY_IMPL(tilelang, CUDA, library) { library.impl("gemm", TORCH_BOX(&gemm)); }

}  // namespace
}  // namespace tlt::ops
