// torch.ops.tilelang.flash_attn, and the inner operator that also returns what a backward needs.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cmath>

#include "jit/attention_call.h"
#include "jit/launch.h"
#include "ops/destination.h"
#include "ops/tensors.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

constexpr const char* kName = "flash_attn";
constexpr int64_t kMaxHeadSize = 256;

enum Dimension : uint8_t { kBatch, kHeads, kLength, kHeadSize, kRank };

void require_equal(Dimension dimension, const Input& input, const Input& other) {
  constexpr std::array<const char*, kRank> kNames{"batch size", "number of heads", "length",
                                                  "head size"};
  require(input.sizes[dimension] == other.sizes[dimension], kName, ": ", input.name, " has shape ",
          input.shape(), " and ", other.name, " has shape ", other.shape(), ". Give them the same ",
          kNames[dimension], " (dimension ", static_cast<int>(dimension), ").");
}

void check_inputs(const Input& q, const Input& k, const Input& v) {
  for (const Input* input : {&q, &k, &v}) {
    input->require_same_kind_as(q);
    require(input->rank == kRank, kName, ": ", input->name, " has shape ", input->shape(),
            ". Give it 4 dimensions: (batch, heads, length, head size).");
  }
  for (const Dimension dimension : {kBatch, kHeadSize}) require_equal(dimension, k, q);
  for (const Dimension dimension : {kBatch, kHeads, kLength}) require_equal(dimension, v, k);
  require(v.sizes[kHeadSize] == q.sizes[kHeadSize], kName, ": v has head size ", v.sizes[kHeadSize],
          " and q has ", q.sizes[kHeadSize],
          ", and unequal head sizes are not supported yet. Pad the smaller with zeros.");
  require(q.sizes[kHeadSize] <= kMaxHeadSize, kName, ": q has head size ", q.sizes[kHeadSize],
          "; the limit is ", kMaxHeadSize, ". Use PyTorch's attention for this call.");
  const int64_t heads = q.sizes[kHeads];
  const int64_t kv_heads = k.sizes[kHeads];
  require(heads == 0 || (kv_heads > 0 && heads % kv_heads == 0), kName, ": k has ", kv_heads,
          " heads and q has ", heads, ". Give k and v a number of heads that divides q's.");
}

void check_options(const std::optional<Tensor>& mask, double dropout_p) {
  require(!mask, kName, ": attn_mask is a tensor, and masks are not supported yet. Pass None, ",
          "with is_causal=True for a causal mask, or use PyTorch's attention for this call.");
  if (dropout_p != 0) {
    fail(kName, ": dropout_p is ", std::to_string(dropout_p),
         ", and dropout is not supported yet. Pass 0, or use PyTorch's attention for this call.");
  }
}

/// Dense, with the head size innermost and the other dimensions in q's order, so that a caller who
/// transposed q can transpose the result back and view it. The fake kernel does the same.
TensorArgument layout_like(const Input& q) {
  std::array<Dimension, kRank> order{kBatch, kHeads, kLength, kHeadSize};
  const auto outer = std::span(order).first(kHeadSize);
  const bool expanded = std::ranges::any_of(outer, [&](Dimension d) { return q.strides[d] == 0; });
  if (!expanded) {
    std::ranges::sort(outer, {}, [&](Dimension d) { return std::pair(-q.strides[d], d); });
  }
  TensorArgument out{.dtype = q.dtype, .rank = kRank, .sizes = q.sizes};
  int64_t stride = 1;
  for (int place = kRank - 1; place >= 0; --place) {
    out.strides[order[place]] = stride;
    stride *= std::max<int64_t>(q.sizes[order[place]], 1);
  }
  return out;
}

TensorArgument one_float_a_row(const Input& q) {
  TensorArgument rows{.dtype = DType::Float32, .rank = kRank - 1, .sizes = q.sizes};
  set_contiguous_strides(rows);
  return rows;
}

std::tuple<Tensor, Tensor, Tensor> flash_attn_forward(
    const Tensor& q_tensor, const Tensor& k_tensor, const Tensor& v_tensor,
    const std::optional<Tensor>& mask, double dropout_p, const std::optional<Tensor>& /*seed*/,
    bool is_causal, std::optional<double> scale) {
  const Input q(kName, "q", q_tensor);
  const Input k(kName, "k", k_tensor);
  const Input v(kName, "v", v_tensor);
  check_inputs(q, k, v);
  check_options(mask, dropout_p);

  jit::AttentionOperands operands{
      .q = q,
      .k = k,
      .v = v,
      .out = layout_like(q),
      .maxima = one_float_a_row(q),
      .sums = one_float_a_row(q),
      .scale = scale.value_or(1 / std::sqrt(static_cast<double>(q.sizes[kHeadSize]))),
      .causal = is_causal};
  std::tuple results{allocate(operands.out, q.place), allocate(operands.maxima, q.place),
                     allocate(operands.sums, q.place)};
  if (!is_empty(operands.out)) {
    const auto [device, queue] = destination_for(q.place);
    jit::launch(jit::attention_call(operands, device), device, queue);
  }
  return results;
}

// To autograd and to tracers this is a composite over the inner operator: see _operators.py.
// Every other call comes straight here, which saves a second dispatch and needs no Python.
Tensor flash_attn(const Tensor& q, const Tensor& k, const Tensor& v,
                  const std::optional<Tensor>& mask, double dropout_p, bool is_causal,
                  std::optional<double> scale) {
  return std::get<0>(flash_attn_forward(q, k, v, mask, dropout_p, std::nullopt, is_causal, scale));
}

void add_kernels(auto& library) {
  library.impl("flash_attn", TORCH_BOX(&flash_attn));
  library.impl("flash_attn_forward", TORCH_BOX(&flash_attn_forward));
}

// Exported programs hold these schemas, so they only ever grow at their ends.
STABLE_TORCH_LIBRARY_FRAGMENT(tilelang, library) {
  library.def(
      "flash_attn(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, float dropout_p=0.0, "
      "bool is_causal=False, *, float? scale=None) -> Tensor");
  library.def(
      "flash_attn_forward(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float dropout_p, "
      "Tensor? seed, bool is_causal, float? scale) -> (Tensor out, Tensor maxima, Tensor sums)");
}
STABLE_TORCH_LIBRARY_IMPL(tilelang, CPU, library) { add_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(tilelang, CUDA, library) { add_kernels(library); }

}  // namespace
}  // namespace tlt::ops
