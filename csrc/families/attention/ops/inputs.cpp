#include "families/attention/ops/inputs.h"

#include <algorithm>
#include <cmath>

#include "jit/compile_together.h"
#include "ops/destination.h"

namespace tlt::ops {
namespace {

constexpr DTypes kCachedTypes{DType::Float16, DType::BFloat16, DType::Float32, DType::Float8,
                              DType::Float8Z};

DTypes dtypes_of_keys(const AttentionArguments& arguments) {
  return arguments.is_cached || arguments.block_table ? kCachedTypes : kFloats;
}

void check_inputs(const Input& q, const Input& k, const Input& v, const AttentionArguments& options,
                  int64_t largest_head) {
  const int heads_at = options.is_cached ? kLength : kHeads;
  const int length_at = options.is_cached ? kHeads : kLength;
  const auto require_equal = [&](int dimension, const Input& input, const Input& other) {
    input.require_shape(input.sizes[dimension] == other.sizes[dimension], " and ", other.name,
                        " has shape ", other.shape(), ". Give them the same ",
                        dimension == kBatch      ? "batch size"
                        : dimension == heads_at  ? "number of heads"
                        : dimension == length_at ? "length"
                                                 : "head size",
                        " (dimension ", dimension, ").");
  };
  for (const Input* input : {&q, &k, &v}) {
    input->require_same_place_as(q);
    input->require_shape(input->rank == kRank, ". Give it 4 dimensions: (batch, ",
                         options.is_cached ? "length, heads" : "heads, length", ", head size).");
  }
  if (!is_float8(k.dtype)) k.require_same_kind_as(q);
  v.require_same_kind_as(is_float8(k.dtype) ? k : q);
  if (!options.is_cached && !options.block_table) require_equal(kBatch, k, q);
  require_equal(kHeadSize, k, q);
  for (const int dimension : {kBatch, kHeads, kLength}) require_equal(dimension, v, k);
  for (const Input* input : {&q, &v}) {
    require(input->sizes[kHeadSize] <= largest_head, q.operator_name, ": ", input->name,
            " has head size ", input->sizes[kHeadSize], "; the limit is ", largest_head,
            ". Use PyTorch's attention for this call.");
  }
  const int64_t heads = q.sizes[heads_at];
  const int64_t kv_heads = k.sizes[heads_at];
  require(heads == 0 || (kv_heads > 0 && heads % kv_heads == 0), q.operator_name, ": k has ",
          kv_heads, " heads and q has ", heads,
          ". Give k and v a number of heads that divides q's.");
}

/// The mask with four dimensions, as broadcasting lines it up with the scores.
TensorArgument checked_mask(const Tensor& tensor, const Input& q, const Input& k) {
  const Input mask = q.sibling("attn_mask", tensor, {DType::Bool, DType::Float32, q.dtype});
  const std::array scores{q.sizes[kBatch], q.sizes[kHeads], q.sizes[kLength], k.sizes[kLength]};
  TensorArgument lined_up{
      .data = mask.data, .dtype = mask.dtype, .rank = kRank, .sizes = {1, 1, 1, 1}};
  bool fits = mask.rank <= kRank;
  for (int from = 0, to = kRank - mask.rank; fits && to < kRank; ++from, ++to) {
    fits = mask.sizes[from] == scores[to] || mask.sizes[from] == 1;
    lined_up.sizes[to] = mask.sizes[from];
    lined_up.strides[to] = mask.strides[from];
  }
  mask.require_shape(fits, ". Give it one that broadcasts to the scores' ", Shape{scores}, ".");
  return lined_up;
}

TensorArgument checked_seed(const OptionalTensor& tensor, const Input& q) {
  require(tensor && tensor->numel() == 1, q.operator_name,
          ": dropout needs a seed. Pass an int64 tensor of one element.");
  const Input seed = q.sibling("seed", *tensor, {DType::Int64});
  return {.data = seed.data, .dtype = seed.dtype, .rank = 1, .sizes = {1}, .strides = {1}};
}

TensorArgument one_float_a_row(const Input& q) {
  TensorArgument rows{.dtype = DType::Float32, .rank = kRank - 1, .sizes = q.sizes};
  set_contiguous_strides(rows);
  return rows;
}

/// A tensor that the forward gave, or its gradient, which must be like `expected`.
TensorArgument checked_saved(const Input& q, const char* name, const Tensor& tensor,
                             const TensorArgument& expected) {
  const Input input = q.sibling(name, tensor, {expected.dtype});
  const Shape shape{expected.used_sizes()};
  input.require_shape(std::ranges::equal(input.used_sizes(), shape.sizes),
                      ". Give it the forward's, ", shape, ".");
  const bool packed = expected.rank == 4 || input.sizes[2] <= 1 || input.strides[2] == 1;
  require(packed, q.operator_name, ": ", name, " has a stride of ", input.strides[2],
          " along the length. Make it contiguous.");
  return input;
}

/// FlexAttention has many programs, and each new function has new ones.
void execute(const AttentionInputs& inputs, const auto& operation) {
  DeviceExecutor executor(inputs.q.place);
  if (inputs.operands.flex == nullptr) return operation(executor);
  jit::CompileTogether together(executor);
  operation(together);
  together.finish();
}

}  // namespace

AttentionInputs::AttentionInputs(const char* operator_name, const AttentionArguments& arguments,
                                 int64_t largest_head)
    : q(operator_name, "q", arguments.q),
      k(operator_name, arguments.is_cached ? "k_cache" : "k", arguments.k,
        dtypes_of_keys(arguments)),
      v(operator_name, arguments.is_cached ? "v_cache" : "v", arguments.v,
        dtypes_of_keys(arguments)) {
  check_inputs(q, k, v, arguments, largest_head);
  if (arguments.is_cached) {
    for (TensorArgument* input : {&q, &k, &v}) *input = with_heads_and_length_swapped(*input);
  }
  const double dropout = arguments.dropout_p;
  if (!(dropout >= 0 && dropout <= 1)) {
    fail(operator_name, ": dropout_p is ", std::to_string(dropout),
         ". Pass a probability from 0 to 1.");
  }
  const auto head_size = static_cast<double>(q.sizes[kHeadSize]);
  operands = {.q = q,
              .k = k,
              .v = v,
              .out = layout_like(q, v.sizes[kHeadSize]),
              .maxima = one_float_a_row(q),
              .sums = one_float_a_row(q),
              .dropout = dropout,
              // Empty heads have products of zero, which the default scale would make NaN.
              .scale = arguments.scale.value_or(head_size == 0 ? 1 : 1 / std::sqrt(head_size)),
              .causal = arguments.is_causal,
              .lower_right = arguments.lower_right};
  if (arguments.mask) operands.mask = checked_mask(*arguments.mask, q, k);
  if (needs_seed(dropout)) operands.seed = checked_seed(arguments.seed, q);
  add_options(arguments, q, operands);
}

void AttentionInputs::attend() const {
  if (operands.sums.is_empty()) return;
  execute(*this, [&](jit::Executor& executor) { jit::attention_forward(operands, executor); });
}

Results AttentionInputs::forward() {
  Results results{allocate(operands.out, q.place), allocate(operands.maxima, q.place),
                  allocate(operands.sums, q.place)};
  attend();
  return results;
}

jit::AttentionGradients AttentionInputs::gradients(const Saved& saved) {
  operands.out = checked_saved(q, "out", saved.out, operands.out);
  operands.maxima = checked_saved(q, "maxima", saved.maxima, operands.maxima);
  operands.sums = checked_saved(q, "sums", saved.sums, operands.sums);
  jit::AttentionGradients result{
      .d_out = checked_saved(q, "grad_out", saved.grad_out, operands.out),
      .dq = layout_like(q, q.sizes[kHeadSize]),
      .dk = layout_like(k, k.sizes[kHeadSize]),
      .dv = layout_like(v, v.sizes[kHeadSize])};
  if (saved.grad_sums)
    result.d_sums = checked_saved(q, "grad_sums", *saved.grad_sums, operands.sums);
  return result;
}

void AttentionInputs::backward(const jit::AttentionGradients& gradients) const {
  if (gradients.dq.is_empty() && gradients.dk.is_empty() && gradients.dv.is_empty() &&
      (!gradients.d_mask || gradients.d_mask->is_empty()))
    return;
  execute(*this,
          [&](jit::Executor& executor) { jit::attention_backward(operands, gradients, executor); });
}

TensorArgument with_heads_and_length_swapped(TensorArgument tensor) {
  std::swap(tensor.sizes[kHeads], tensor.sizes[kLength]);
  std::swap(tensor.strides[kHeads], tensor.strides[kLength]);
  return tensor;
}

TensorArgument layout_like(const TensorArgument& model, int64_t columns) {
  std::array<Dimension, kRank> order{kBatch, kHeads, kLength, kHeadSize};
  const auto outer = std::span(order).first(kHeadSize);
  const bool expanded =
      std::ranges::any_of(outer, [&](Dimension d) { return model.strides[d] == 0; });
  if (!expanded) {
    std::ranges::sort(outer, {}, [&](Dimension d) { return std::pair(-model.strides[d], d); });
  }
  TensorArgument result{.dtype = model.dtype, .rank = kRank, .sizes = model.sizes};
  result.sizes[kHeadSize] = columns;
  int64_t stride = 1;
  for (int place = kRank - 1; place >= 0; --place) {
    result.strides[order[place]] = stride;
    stride *= std::max<int64_t>(result.sizes[order[place]], 1);
  }
  return result;
}

}  // namespace tlt::ops
