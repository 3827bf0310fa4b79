#include <algorithm>

#include "jit/attention_call.h"
#include "jit/gemm_calls.h"
#include "python/bindings.h"
#include "support/error.h"

namespace tlt::python {

TensorArgument describe(const py::handle& tensor) {
  const auto sizes = tensor.attr("shape").cast<std::vector<int64_t>>();
  const auto strides = tensor.attr("stride")().cast<std::vector<int64_t>>();
  const std::string type_name = py::str(tensor.attr("dtype"));
  const std::optional<DType> dtype = dtype_named(type_name.substr(type_name.find('.') + 1));
  if (!dtype) fail("a tensor has dtype ", type_name, ". Use float16, bfloat16 or float32.");
  require(sizes.size() <= kMaxRank, "a tensor has ", sizes.size(), " dimensions; the limit is ",
          kMaxRank, ". Flatten its leading ones.");
  TensorArgument argument{.data = PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr()),
                          .dtype = *dtype,
                          .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, argument.sizes.begin());
  std::ranges::copy(strides, argument.strides.begin());
  return argument;
}

namespace {

Specialization attention_specialization(const std::array<py::object, 6>& tensors, double scale,
                                        bool causal, const std::string& target) {
  const auto& [q, k, v, out, maxima, sums] = tensors;
  const jit::AttentionOperands operands{
      describe(q),      describe(k),    describe(v), describe(out),
      describe(maxima), describe(sums), scale,       causal};
  const jit::Device device = jit::flagship_device(target_named(target));
  return jit::attention_call(operands, device).key().specialization();
}

Specialization gemm_specialization(const std::array<py::object, 4>& tensors,
                                   const std::string& target) {
  const auto& [a, b, bias, out] = tensors;
  const jit::GemmCalls calls(describe(a), describe(b),
                             bias.is_none() ? std::nullopt : std::optional(describe(bias)),
                             describe(out));
  return calls.call(0, jit::flagship_device(target_named(target))).key().specialization();
}

}  // namespace

void bind_calls(py::module_& module) {
  module.def("attention_specialization", attention_specialization);
  module.def("gemm_specialization", gemm_specialization);
}

}  // namespace tlt::python
