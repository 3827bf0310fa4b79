// The inner operator that gives the gradient of attention's sinks.
#include "families/attention/ops/inputs.h"
#include "jit/tensor_class.h"
#include "kernels/sinks_backward.h"
#include "ops/destination.h"

namespace tlt::ops {
namespace {

Tensor flash_attn_sinks_backward(const Tensor& grad_out, const Tensor& out, const Tensor& maxima,
                                 const Tensor& sums, const OptionalTensor& grad_sums,
                                 const Tensor& sinks, double unit) {
  using namespace kernels::sinks_backward;
  const Input first("flash_attn_sinks_backward", "out", out);
  const auto& sizes = first.sizes;
  const auto outputs = [&](const char* name, const Tensor& tensor) {
    jit::Operand rows = jit::classified(checked_input(first, name, tensor, {first.dtype},
                                                      {sizes[0], sizes[1], sizes[2], sizes[3]},
                                                      "(batch, heads, length, value size)"));
    if (rows.known.unit_dimension != 3) rows.known = {};
    return rows;
  };
  const auto row_values = [&](const char* name, const Tensor& tensor) -> jit::Operand {
    return checked_input(first, name, tensor, {DType::Float32}, {sizes[0], sizes[1], sizes[2]},
                         "(batch, heads, length)");
  };
  SinksBackward call{.out = outputs("out", out),
                     .d_out = outputs("grad_out", grad_out),
                     .maxima = row_values("maxima", maxima),
                     .sums = row_values("sums", sums),
                     .d_sums = grad_sums ? row_values("grad_sums", *grad_sums) : jit::Operand{},
                     .sinks = checked_input(first, "sinks", sinks, kFloats, {sizes[1]}, "(heads)"),
                     .unit = unit,
                     .share_count = sizes[0] * ceil_div(sizes[2], kRows)};
  call.d_sinks = call.sinks;
  set_contiguous_strides(call.d_sinks);
  Tensor result = allocate(call.d_sinks, first.place);
  DeviceExecutor executor(first.place);
  call.launch(executor);
  return result;
}

const Operator kSinksOperator(
    "flash_attn_sinks_backward(Tensor grad_out, Tensor out, Tensor maxima, Tensor sums, "
    "Tensor? grad_sums, Tensor sinks, float unit) -> Tensor",
    TORCH_BOX(&flash_attn_sinks_backward));

}  // namespace
}  // namespace tlt::ops
