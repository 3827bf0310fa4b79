// torch.ops.tilelang.experts, and its two inner operators.
#include <algorithm>
#include <cmath>

#include "families/gemm/experts.h"
#include "families/gemm/runs.h"
#include "kernels/activations.h"
#include "kernels/gates.h"
#include "ops/destination.h"
#include "ops/operator.h"

namespace tlt::ops {
namespace {

const char* const kName = "experts";

void require_sizes(const Input& input, std::initializer_list<int64_t> sizes, const char* meaning) {
  input.require_shape(std::ranges::equal(input.used_sizes(), sizes), ". Give it ", meaning,
                      ", which is ", Shape{sizes}, " here.");
}

/// A layer whose arguments have been checked. It throws a UserError that names the one at fault.
struct CheckedLayer : jit::ExpertLayer {
  CheckedLayer(const Tensor& x_tensor, const Tensor& index_tensor, const Tensor& weights_tensor,
               const Tensor& up_tensor, const Tensor& down_tensor,
               const OptionalTensor& up_bias_tensor, const OptionalTensor& down_bias_tensor)
      : first(kName, "x", x_tensor) {
    first.require_shape(first.rank == 2, ". Give it (tokens, size); flatten a batch.");
    x = first;
    const auto [tokens, size] = std::pair{x.sizes[0], x.sizes[1]};
    const Input chosen = first.sibling("index", index_tensor, {DType::Int32, DType::Int64});
    chosen.require_shape(chosen.rank == 2 && chosen.sizes[0] == tokens, " and x has shape ",
                         first.shape(), ". Give it a row of experts for each token.");
    index = chosen;
    chosen.require_shape(rows() <= jit::kMaxSize, ", which is too many choices. Split the call.");
    const Input shares = first.sibling("weights", weights_tensor, kFloats);
    require_sizes(shares, {tokens, index.sizes[1]}, "one for each choice");
    weights = shares;

    const Input second = like_x("down", down_tensor);
    second.require_shape(second.rank == 3 && second.sizes[2] == size, " and x has shape ",
                         first.shape(),
                         ". Give it (experts, width, size); pass Linears' weights as down.mT.");
    down = second;
    const int64_t experts = down.sizes[0];
    second.require_shape(experts >= 1 && experts <= jit::kMostGroups, ". Give it 1 to ",
                         jit::kMostGroups, " experts.");
    const Input opening = like_x("up", up_tensor);
    const int64_t columns =
        opening.rank == 3 && opening.sizes[2] == width() ? width() : 2 * width();
    require_sizes(opening, {experts, size, columns},
                  "(experts, size, 2 * width), or half of those columns without a gate");
    up = opening;
    if (up_bias_tensor)
      up_bias = shaped("up_bias", *up_bias_tensor, experts, columns, "a row for each expert");
    if (down_bias_tensor)
      down_bias = shaped("down_bias", *down_bias_tensor, experts, size, "a row for each expert");
  }

  void set_gate(const std::string& name, bool is_interleaved, double alpha,
                std::optional<double> limit, double offset) {
    using namespace kernels::gates;
    const auto& known = kernels::activations::kFunctions;
    const auto* const found = std::ranges::find(known, name, &jit::Function::name);
    require(found != known.end(), "experts: activation is '", name, "'. Pass one of ",
            join(known, ", ", [](const auto* each) { return each->name; }), ".");
    require(alpha == 1 || (name == "silu" && std::isfinite(alpha)), "experts: alpha is ",
            std::to_string(alpha), ". It must be finite, and only 'silu' takes one.");
    require(limit.value_or(0) >= 0, "experts: limit is ", std::to_string(limit.value_or(0)),
            ". Pass 0 or more, or None.");
    require(is_gated() || width() == 0 || (!is_interleaved && offset == 0),
            "experts: up has only as many columns as down has rows, so there is no gate. Give it "
            "twice as many, or pass neither interleaved nor offset.");
    interleaved = is_interleaved && is_gated();
    if (limit) activation.push_back({&kAtMost, {.real = *limit}});
    activation.push_back(alpha == 1 ? jit::Closure{*found}
                                    : jit::Closure{&kSwish, {.real = alpha}});
    if (limit && is_gated()) change_up.push_back({&kWithin, {.real = *limit}});
    if (offset != 0) change_up.push_back({&kPlus, {.real = offset}});
  }

  [[nodiscard]] Input like_x(const char* name, const Tensor& tensor) const {
    const Input input = first.sibling(name, tensor, kFloats);
    input.require_same_kind_as(first);
    return input;
  }

  [[nodiscard]] Input shaped(const char* name, const Tensor& tensor, int64_t height,
                             int64_t columns, const char* meaning) const {
    const Input input = like_x(name, tensor);
    require_sizes(input, {height, columns}, meaning);
    return input;
  }

  Input first;
};

/// A contiguous tensor like `model`, whose layout goes to `made`.
Tensor allocate_like(const TensorArgument& model, const Place& place, TensorArgument& made,
                     bool by_columns = false) {
  made = model.transposed_if(by_columns);
  set_contiguous_strides(made);
  made = made.transposed_if(by_columns);
  return allocate(made, place);
}

Tensor forward(const CheckedLayer& layer, const TensorArgument& products) {
  TensorArgument out;
  Tensor result = allocate_like(layer.x, layer.first.place, out);
  DeviceExecutor executor(layer.first.place);
  jit::experts_forward(layer, out, products, executor);
  return result;
}

Tensor experts(const Tensor& x, const Tensor& index, const Tensor& weights, const Tensor& up,
               const Tensor& down, const OptionalTensor& up_bias, const OptionalTensor& down_bias,
               StringHandle activation, bool interleaved, double alpha, std::optional<double> limit,
               double offset) {
  const std::string name = take_string(activation);
  CheckedLayer layer(x, index, weights, up, down, up_bias, down_bias);
  layer.set_gate(name, interleaved, alpha, limit, offset);
  return forward(layer, {});
}

std::tuple<Tensor, Tensor> experts_forward(const Tensor& x, const Tensor& index,
                                           const Tensor& weights, const Tensor& up,
                                           const Tensor& down, const OptionalTensor& up_bias,
                                           const OptionalTensor& down_bias, StringHandle activation,
                                           bool interleaved, double alpha,
                                           std::optional<double> limit, double offset) {
  const std::string name = take_string(activation);
  CheckedLayer layer(x, index, weights, up, down, up_bias, down_bias);
  layer.set_gate(name, interleaved, alpha, limit, offset);
  TensorArgument products;
  const Tensor kept =
      allocate_like({.dtype = layer.x.dtype, .rank = 2, .sizes = {layer.rows(), layer.up.sizes[2]}},
                    layer.first.place, products);
  return {forward(layer, products), kept};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> experts_backward(
    const Tensor& grad_out, const Tensor& products, int64_t wanted, int64_t by_columns,
    const Tensor& x, const Tensor& index, const Tensor& weights, const Tensor& up,
    const Tensor& down, const OptionalTensor& up_bias, const OptionalTensor& down_bias,
    StringHandle activation, bool interleaved, double alpha, std::optional<double> limit,
    double offset) {
  const std::string name = take_string(activation);
  CheckedLayer layer(x, index, weights, up, down, up_bias, down_bias);
  layer.set_gate(name, interleaved, alpha, limit, offset);
  const Input changes =
      layer.shaped("grad_out", grad_out, layer.x.sizes[0], layer.x.sizes[1], "the shape of x");
  const Input kept =
      layer.shaped("products", products, layer.rows(), layer.up.sizes[2], "a row for each choice");

  using Tensors = jit::ExpertTensors;
  Tensors gradients;
  const auto gradient = [&](int bit, TensorArgument Tensors::* which) {
    const TensorArgument& primal = layer.*which;
    const Place& place = layer.first.place;
    if ((wanted >> bit & 1) != 0 && primal.rank > 0)
      return allocate_like(primal, place, gradients.*which,
                           primal.rank == 3 && (by_columns >> bit & 1) != 0);
    TensorArgument empty{.dtype = layer.x.dtype, .rank = 1, .strides = {1}};
    return allocate(empty, place);
  };
  std::tuple results{gradient(0, &Tensors::x),       gradient(1, &Tensors::weights),
                     gradient(2, &Tensors::up),      gradient(3, &Tensors::down),
                     gradient(4, &Tensors::up_bias), gradient(5, &Tensors::down_bias)};
  DeviceExecutor executor(layer.first.place);
  jit::experts_backward(layer, kept, changes, gradients, executor);
  return results;
}

const char* const kLayer =
    "Tensor x, Tensor index, Tensor weights, Tensor up, Tensor down, Tensor? up_bias=None, "
    "Tensor? down_bias=None, str activation='silu', bool interleaved=False, float alpha=1.0, "
    "float? limit=None, float offset=0.0";

const Operator kExperts(cat("experts(", kLayer, ") -> Tensor"), TORCH_BOX(&experts));
const Operator kExpertsForward(cat("experts_forward(", kLayer,
                                   ") -> (Tensor out, Tensor products)"),
                               TORCH_BOX(&experts_forward));
// `wanted` and `by_columns` have a bit for each result. One that is not wanted is empty.
const Operator kExpertsBackward(
    cat("experts_backward(Tensor grad_out, Tensor products, int wanted, int by_columns, ", kLayer,
        ") -> (Tensor x, Tensor weights, Tensor up, Tensor down, Tensor up_bias, "
        "Tensor down_bias)"),
    TORCH_BOX(&experts_backward));

}  // namespace
}  // namespace tlt::ops
