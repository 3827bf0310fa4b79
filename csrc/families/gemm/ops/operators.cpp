// torch.ops.tilelang.gemm, its inner operator, and scaled_gemm.
#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "families/gemm/ops/inputs.h"
#include "kernels/activations.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

using Optional = std::optional<Tensor>;
using torch::headeronly::ScalarType;
using enum jit::GemmOperands::Name;

const jit::Function* activation_named(std::optional<StringHandle> handle) {
  if (!handle) return nullptr;
  const std::string name = take_string(*handle);
  using kernels::activations::kFunctions;
  const auto* const found = std::ranges::find(kFunctions, name, &jit::Function::name);
  require(found != kFunctions.end(), "gemm: activation is '", name, "'. Pass one of ",
          join(kFunctions, ", ", [](const auto* each) { return each->name; }), ", or None.");
  return *found;
}

void add_epilogue(GemmInputs& inputs, const Optional& bias, const Optional& residual,
                  const Optional& up, const Optional& up_bias) {
  require(up || !up_bias, "gemm: up_bias is given without up. Pass both, or neither.");
  if (up) inputs.add_up(*up);
  inputs.add(kBias, "bias", bias);
  inputs.add(kUpBias, "up_bias", up_bias);
  inputs.add(kResidual, "residual", residual);
}

constexpr auto kFloats = {DType::Float16, DType::BFloat16, DType::Float32};

Tensor gemm(const Tensor& a, const Tensor& b, const Optional& bias,
            std::optional<StringHandle> name, const Optional& residual, const Optional& up,
            const Optional& up_bias) {
  const jit::Function* activation = activation_named(name);
  GemmInputs inputs("gemm", a, b, kFloats);
  add_epilogue(inputs, bias, residual, up, up_bias);
  Tensor out = inputs.add_result(kOut, inputs.a().dtype);
  inputs.launch(activation);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> gemm_forward(const Tensor& a, const Tensor& b,
                                                const Optional& bias,
                                                std::optional<StringHandle> name,
                                                const Optional& residual, const Optional& up,
                                                const Optional& up_bias) {
  const jit::Function* activation = activation_named(name);
  GemmInputs inputs("gemm", a, b, kFloats);
  add_epilogue(inputs, bias, residual, up, up_bias);
  const DType dtype = inputs.a().dtype;
  std::tuple results{inputs.add_result(kOut, dtype), inputs.add_result(kProduct, dtype),
                     inputs.add_result(kUpProduct, dtype, up.has_value())};
  inputs.launch(activation);
  return results;
}

DType result_dtype(ScalarType type) {
  if (type == ScalarType::Float8_e4m3fn) return DType::Float8;
  if (type == ScalarType::Float8_e4m3fnuz) return DType::Float8Z;
  if (type == ScalarType::Half) return DType::Float16;
  if (type == ScalarType::BFloat16) return DType::BFloat16;
  require(type == ScalarType::Float, "scaled_gemm: out_dtype is ", toString(type),
          ". Pass float32, bfloat16, float16 or the dtype of a.");
  return DType::Float32;
}

Tensor scaled_gemm(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
                   const Optional& bias, std::optional<ScalarType> out_dtype, bool use_fast_accum) {
  GemmInputs inputs("scaled_gemm", a, b, {DType::Float8, DType::Float8Z});
  // A vector would broadcast along the wrong dimension whenever M equals N.
  require(scale_a.dim() == 0 || scale_a.size(scale_a.dim() - 1) == 1,
          "scaled_gemm: scale_a has shape ", Shape{scale_a.sizes()},
          ". Give it one element, or one for each row of a: (M, 1).");
  require(scale_b.dim() < 2 || scale_b.size(scale_b.dim() - 2) == 1,
          "scaled_gemm: scale_b has shape ", Shape{scale_b.sizes()},
          ". Give it one element, or one for each column of b: (1, N).");
  inputs.add(kScaleA, "scale_a", scale_a, {DType::Float32});
  inputs.add(kScaleB, "scale_b", scale_b, {DType::Float32});
  inputs.add(kBias, "bias", bias, kFloats);
  Tensor out = inputs.add_result(kOut, out_dtype ? result_dtype(*out_dtype) : inputs.a().dtype);
  inputs.launch(nullptr, use_fast_accum);
  return out;
}

void add_kernels(auto& library) {
  library.impl("gemm", TORCH_BOX(&gemm));
  library.impl("gemm_forward", TORCH_BOX(&gemm_forward));
  library.impl("scaled_gemm", TORCH_BOX(&scaled_gemm));
}

// Exported programs hold these schemas, so they only ever grow at their ends.
STABLE_TORCH_LIBRARY_FRAGMENT(tilelang, library) {
  library.def(
      "gemm(Tensor a, Tensor b, Tensor? bias=None, str? activation=None, Tensor? residual=None, "
      "Tensor? up=None, Tensor? up_bias=None) -> Tensor");
  library.def(
      "gemm_forward(Tensor a, Tensor b, Tensor? bias=None, str? activation=None, "
      "Tensor? residual=None, Tensor? up=None, Tensor? up_bias=None) "
      "-> (Tensor out, Tensor product, Tensor up_product)");
  library.def(
      "scaled_gemm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
      "ScalarType? out_dtype=None, bool use_fast_accum=False) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(tilelang, CPU, library) { add_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(tilelang, CUDA, library) { add_kernels(library); }

}  // namespace
}  // namespace tlt::ops
