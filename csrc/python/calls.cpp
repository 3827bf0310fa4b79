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

std::optional<TensorArgument> describe_optional(const py::handle& tensor) {
  return tensor.is_none() ? std::nullopt : std::optional(describe(tensor));
}

/// Runs nothing, and keeps the shape class of the last call.
struct Recorder final : jit::Executor {
  explicit Recorder(const std::string& target) : card(jit::flagship_device(target_named(target))) {}

  [[nodiscard]] const jit::Device& device() const override { return card; }
  void allocate(TensorArgument& /*workspace*/) override {}
  void launch(const jit::Call& call) override { last = call.key().specialization(); }

  jit::Device card;
  Specialization last;
};

/// Only whether each is there reaches a kernel's key, so one tensor of integers stands for all.
void add_options(const py::kwargs& options, jit::AttentionOperands& operands) {
  const TensorArgument integers{.dtype = DType::Int32, .rank = 1, .sizes = {9}};
  const TensorArgument floats{.rank = 3, .sizes = operands.q.sizes};
  for (const auto& [key, value] : options) {
    const auto name = key.cast<std::string>();
    if (!value.cast<bool>()) continue;
    operands.lower_right = true;
    if (name == "window") {
      operands.window = jit::Window{};
    } else if (name == "softcap") {
      operands.softcap = 1;
    } else if (name == "alibi" || name == "sinks") {
      (name == "alibi" ? operands.alibi_slopes : operands.sinks) = floats;
    } else if (name == "packed") {
      operands.packed = {integers, integers, operands.q.sizes[2]};
    } else if (name == "cached") {
      operands.cache = jit::CacheUse{};
    } else {
      require(name == "paged", "attention has no option named ", name);
      operands.pages = integers;
    }
  }
}

Specialization attention_specialization(const std::array<py::object, 6>& tensors, double scale,
                                        bool causal, const std::string& target,
                                        const py::object& mask, double dropout,
                                        const std::optional<std::array<py::object, 5>>& gradients,
                                        bool deterministic, const py::kwargs& options) {
  const auto& [q, k, v, out, maxima, sums] = tensors;
  jit::AttentionOperands operands{.q = describe(q),
                                  .k = describe(k),
                                  .v = describe(v),
                                  .out = describe(out),
                                  .maxima = describe(maxima),
                                  .sums = describe(sums),
                                  .mask = describe_optional(mask),
                                  .dropout = dropout,
                                  .scale = scale,
                                  .causal = causal};
  add_options(options, operands);
  Recorder recorder(target);
  if (gradients) {
    const auto& [d_out, dq, dk, dv, d_mask] = *gradients;
    jit::attention_backward(operands,
                            {describe(d_out), describe(dq), describe(dk), describe(dv),
                             describe_optional(d_mask), deterministic},
                            recorder);
  } else {
    jit::attention_forward(operands, recorder);
  }
  return recorder.last;
}

Specialization gemm_specialization(const std::array<py::object, 4>& tensors,
                                   const std::string& target) {
  const auto& [a, b, bias, out] = tensors;
  Recorder recorder(target);
  jit::GemmCalls(describe(a), describe(b), describe_optional(bias), describe(out)).launch(recorder);
  return recorder.last;
}

}  // namespace

void bind_calls(py::module_& module) {
  using namespace py::literals;
  module.def("attention_specialization", attention_specialization, "tensors"_a, "scale"_a,
             "causal"_a, "target"_a, "mask"_a = py::none(), "dropout"_a = 0.0,
             "gradients"_a = py::none(), "deterministic"_a = false);
  module.def("gemm_specialization", gemm_specialization);
}

}  // namespace tlt::python
