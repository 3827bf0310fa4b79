#include "families/gemm/experts.h"

#include "families/gemm/grouped.h"
#include "jit/tensor_class.h"
#include "kernels/experts.h"
#include "kernels/sort_choices.h"

namespace tlt::jit {
namespace {

using namespace kernels::experts;
using Sorted = kernels::sort_choices::SortChoices;

bool is_given(const TensorArgument& tensor) { return tensor.rank > 0; }

Operand if_given(const TensorArgument& tensor) {
  return is_given(tensor) ? classified(tensor) : Operand{};
}

Sorted sorted(const ExpertLayer& layer, Executor& executor) {
  const Sorted call{
      .index = layer.index,
      .weights = layer.weights,
      .offs = executor.workspace(DType::Int32, {layer.up.sizes[0]}),
      .sources = executor.workspace(DType::Int32, {layer.rows()}),
      .row_weights = executor.workspace(DType::Float32, {layer.rows()}),
      .places = executor.workspace(DType::Int32, {layer.index.sizes[0], layer.index.sizes[1]})};
  call.launch(executor);
  return call;
}

Operand new_rows(const ExpertLayer& layer, int64_t columns, Executor& executor) {
  return classified_row_major(
      executor.workspace(layer.x.dtype, {layer.rows(), columns}, Rows::Aligned));
}

/// The two parts of a tensor whose last dimension is that of `up`. Without a gate, `up` is absent.
struct Halves {
  Operand gate;
  Operand up;

  Halves(TensorArgument both, const ExpertLayer& layer) : gate(if_given(both)) {
    if (!is_given(both) || !layer.is_gated()) return;
    int64_t& stride = both.strides[both.rank - 1];
    const int64_t distance = stride * (layer.interleaved ? 1 : layer.width());
    both.sizes[both.rank - 1] = layer.width();
    if (layer.interleaved) stride *= 2;
    gate = classified(both);
    if (both.data != nullptr)
      both.data = static_cast<std::byte*>(both.data) + distance * size_in_bytes(both.dtype);
    up = classified(both);
  }
};

/// The rows between the two products.
Operand hidden_rows(const ExpertLayer& layer, const Sorted& rows, const TensorArgument& products,
                    Executor& executor) {
  const Operand hidden = new_rows(layer, layer.width(), executor);
  kernels::grouped::GroupedGemm call{.a = loaded_by_rows(layer.x, executor),
                                     .offs = rows.offs,
                                     .sources = rows.sources,
                                     .clears_rest = is_given(products)};
  if (layer.interleaved) {
    call.b = classified(layer.up);
    call.bias = if_given(layer.up_bias);
    call.out = is_given(products) ? classified_row_major(products)
                                  : new_rows(layer, layer.up.sizes[2], executor);
    launch_rows(call, executor);
    const auto [gate, up] = Halves(call.out, layer);
    ApplyGates{gate, up, rows.offs, hidden, layer.activation, layer.change_up}.launch(executor);
    return hidden;
  }
  const Halves matrices(layer.up, layer);
  const Halves biases(layer.up_bias, layer);
  const Halves kept(products, layer);
  call.b = matrices.gate;
  call.up = matrices.up;
  call.bias = biases.gate;
  call.up_bias = biases.up;
  call.product = kept.gate;
  call.up_product = kept.up;
  call.activation = layer.activation;
  call.change_up = layer.change_up;
  call.out = hidden;
  launch_rows(call, executor);
  return hidden;
}

/// Each row times its expert's matrix. With `sources`, the rows of `a` are the tokens.
Operand multiply(const ExpertLayer& layer, const Sorted& rows, const Operand& a,
                 const TensorArgument& matrices, Executor& executor, const Operand& sources = {}) {
  const Operand out = new_rows(layer, matrices.sizes[2], executor);
  launch_rows(
      {.a = a, .b = classified(matrices), .offs = rows.offs, .out = out, .sources = sources},
      executor);
  return out;
}

/// Each expert's `tokens.T @ b`, over its own rows. `out` may lie either way.
void sum_products(const Sorted& rows, const Operand& tokens, const Operand& b,
                  const TensorArgument& out, Executor& executor) {
  if (out.strides[2] == 1) {
    return launch_sums({.a = tokens,
                        .b = b,
                        .offs = rows.offs,
                        .out = classified_row_major(out),
                        .a_sources = rows.sources},
                       executor);
  }
  launch_sums({.a = b,
               .b = tokens,
               .offs = rows.offs,
               .out = classified_row_major(out.transposed_if(true)),
               .b_sources = rows.sources},
              executor);
}

}  // namespace

void experts_forward(const ExpertLayer& layer, const TensorArgument& out,
                     const TensorArgument& products, Executor& executor) {
  const Sorted rows = sorted(layer, executor);
  const Operand hidden = hidden_rows(layer, rows, products, executor);
  SumChoices{.results = multiply(layer, rows, hidden, layer.down, executor),
             .places = rows.places,
             .out = classified_row_major(out),
             .weights = layer.weights,
             .index = layer.index,
             .bias = if_given(layer.down_bias)}
      .launch(executor);
}

void experts_backward(const ExpertLayer& layer, const TensorArgument& products,
                      const TensorArgument& d_out, const ExpertTensors& gradients,
                      Executor& executor) {
  const Sorted rows = sorted(layer, executor);
  const Operand changes = loaded_by_rows(d_out, executor);
  const Operand d_products = new_rows(layer, layer.up.sizes[2], executor);
  const Halves inputs(products, layer);
  const Halves slopes(d_products, layer);
  const GateGradients gates{
      .gate = inputs.gate,
      .up = inputs.up,
      .offs = rows.offs,
      .row_weights = rows.row_weights,
      .d_hidden =
          multiply(layer, rows, changes, layer.down.transposed_if(true), executor, rows.sources),
      .d_gate = slopes.gate,
      .d_up = slopes.up,
      .weighted = new_rows(layer, layer.width(), executor),
      .d_row_weights = executor.workspace(DType::Float32, {layer.rows()}),
      .activation = layer.activation,
      .change_up = layer.change_up};
  gates.launch(executor);

  if (is_given(gradients.weights)) {
    WeightGradients{gates.d_row_weights,      rows.places, gradients.weights, changes, layer.index,
                    if_given(layer.down_bias)}
        .launch(executor);
  }
  if (is_given(gradients.down))
    sum_products(rows, changes, gates.weighted, gradients.down.transposed_if(true), executor);
  if (is_given(gradients.up))
    sum_products(rows, loaded_by_rows(layer.x, executor), d_products, gradients.up, executor);
  if (is_given(gradients.down_bias)) {
    BiasGradient{changes, rows.offs, gradients.down_bias, rows.row_weights, rows.sources}.launch(
        executor);
  }
  if (is_given(gradients.up_bias))
    BiasGradient{d_products, rows.offs, gradients.up_bias, rows.row_weights}.launch(executor);
  if (is_given(gradients.x)) {
    SumChoices{.results = multiply(layer, rows, d_products, layer.up.transposed_if(true), executor),
               .places = rows.places,
               .out = classified_row_major(gradients.x),
               .index = layer.index}
        .launch(executor);
  }
}

}  // namespace tlt::jit
