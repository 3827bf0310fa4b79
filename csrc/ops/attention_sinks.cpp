// The inner operator that gives the gradient of attention's sinks.
#include <torch/csrc/stable/library.h>

#include "jit/tensor_class.h"
#include "ops/attention_inputs.h"
#include "ops/destination.h"
#include "support/arithmetic.h"
#include "support/embedded.h"

namespace tlt::ops {
namespace {

constexpr const char* kName = "flash_attn_sinks_backward";
constexpr int64_t kRows = 32;  // As in kernels/sinks_backward.py.

Tensor flash_attn_sinks_backward(const Tensor& grad_out, const Tensor& out, const Tensor& maxima,
                                 const Tensor& sums, const OptionalTensor& grad_sums,
                                 const Tensor& sinks, double unit) {
  static const jit::Program program{"sinks_backward", embedded_program("sinks_backward.tile")};
  const Input given_out(kName, "out", out);
  const auto& sizes = given_out.sizes;
  jit::Call call(program);
  for (const auto& [name, tensor] : {std::pair{"out", &out}, {"grad_out", &grad_out}}) {
    TensorArgument rows = checked_input(given_out, name, *tensor, {given_out.dtype},
                                        {sizes[0], sizes[1], sizes[2], sizes[3]},
                                        "(batch, heads, length, value size)");
    const TensorClass tensor_class = jit::classify(rows);
    call.add_tensor(rows, tensor_class.unit_dimension == 3 ? tensor_class : TensorClass{});
  }
  for (const auto& [name, tensor] :
       {std::pair{"maxima", &maxima}, {"sums", &sums}, {"grad_sums", given(grad_sums)}}) {
    if (tensor == nullptr) {
      call.add_tensor({}, {});
    } else {
      call.add_tensor(checked_input(given_out, name, *tensor, {DType::Float32},
                                    {sizes[0], sizes[1], sizes[2]}, "(batch, heads, length)"),
                      {});
    }
  }
  TensorArgument d_sinks =
      checked_input(given_out, "sinks", sinks, {DType::Float16, DType::BFloat16, DType::Float32},
                    {sizes[1]}, "(heads)");
  call.add_tensor(d_sinks, {});
  set_contiguous_strides(d_sinks);
  Tensor result = allocate(d_sinks, given_out.place);
  call.add_tensor(d_sinks, {});

  DeviceExecutor executor(given_out.place);
  TensorArgument shares =
      executor.workspace(DType::Float32, {sizes[1], sizes[0] * ceil_div(sizes[2], kRows), 1, 1});
  shares.rank = 2;
  call.add_tensor(shares, {});
  call.add_scalar({.real = unit});
  call.bind("dtype", given_out.dtype);
  call.bind("sink_dtype", d_sinks.dtype);
  call.bind("value_size", sizes[3]);
  call.bind("has_d_sums", grad_sums.has_value());
  executor.launch(call);
  return result;
}

void add_kernels(auto& library) { library.impl(kName, TORCH_BOX(&flash_attn_sinks_backward)); }

// Exported programs hold this schema, so it only ever grows at its end.
STABLE_TORCH_LIBRARY_FRAGMENT(tilelang, library) {
  library.def(
      "flash_attn_sinks_backward(Tensor grad_out, Tensor out, Tensor maxima, Tensor sums, "
      "Tensor? grad_sums, Tensor sinks, float unit) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(tilelang, CPU, library) { add_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(tilelang, CUDA, library) { add_kernels(library); }

}  // namespace
}  // namespace tlt::ops
