// torch.ops.tilelang.flash_attn, and the inner operators of its forward and its backward.
#include "families/attention/ops/inputs.h"
#include "ops/destination.h"

namespace tlt::ops {
namespace {

/// `deterministic` is for the backward, to which autograd hands it.
Results flash_attn_forward(const ScoreOptions& scores, const Tensor& q, const Tensor& k,
                           const Tensor& v, const OptionalTensor& mask, double dropout_p,
                           const OptionalTensor& seed, bool is_causal, std::optional<double> scale,
                           bool lower_right, const WindowSize& window_size,
                           const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
                           int64_t max_seqlen_q, const OptionalTensor& block_table,
                           const OptionalTensor& sinks, bool /*deterministic*/,
                           const OptionalTensor& k_descale, const OptionalTensor& v_descale) {
  AttentionInputs inputs(
      "flash_attn",
      {q, k, v, mask, dropout_p, seed, is_causal, scale, lower_right, scores, window_size, sinks,
       cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table, k_descale, v_descale});
  return inputs.forward();
}

Gradients flash_attn_backward(const ScoreOptions& scores, const Tensor& grad_out, const Tensor& q,
                              const Tensor& k, const Tensor& v, const Tensor& out,
                              const Tensor& maxima, const Tensor& sums, const OptionalTensor& mask,
                              double dropout_p, const OptionalTensor& seed, bool is_causal,
                              std::optional<double> scale, bool lower_right, bool mask_grad,
                              bool deterministic, const OptionalTensor& grad_sums,
                              const WindowSize& window_size, const OptionalTensor& cu_seqlens_q,
                              const OptionalTensor& cu_seqlens_k, int64_t max_seqlen_q) {
  AttentionInputs inputs("flash_attn_backward",
                         {q, k, v, mask, dropout_p, seed, is_causal, scale, lower_right, scores,
                          window_size, kNone, cu_seqlens_q, cu_seqlens_k, max_seqlen_q},
                         kLargestHeadBackward);
  const jit::AttentionOperands& operands = inputs.operands;
  jit::AttentionGradients gradients = inputs.gradients({grad_out, out, maxima, sums, grad_sums});
  gradients.deterministic = deterministic;

  TensorArgument d_mask{.dtype = inputs.q.dtype, .rank = 1};
  if (mask_grad) {
    require(
        operands.mask && is_float(operands.mask->dtype),
        "flash_attn_backward: mask_grad is True, but attn_mask is not a float tensor. Pass False.");
    d_mask = Input("flash_attn_backward", "attn_mask", *mask);
  }
  set_contiguous_strides(d_mask);
  const Place& place = inputs.q.place;
  Gradients results{allocate(gradients.dq, place), allocate(gradients.dk, place),
                    allocate(gradients.dv, place), allocate(d_mask, place)};
  if (mask_grad) {
    gradients.d_mask = operands.mask;
    gradients.d_mask->data = d_mask.data;
    set_contiguous_strides(*gradients.d_mask);
  }
  inputs.backward(gradients);
  return results;
}

/// As `torch.randint(2**62, ())` draws it.
Tensor draw_seed(const Place& place) {
  using torch::stable::detail::from;
  TensorArgument layout{.dtype = DType::Int64, .rank = 1, .sizes = {1}, .strides = {1}};
  std::array stack{from(allocate(layout, place)), from(int64_t{1} << 62), from(std::nullopt)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::random_", "to", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

/// One tensor for the maxima and the sums, since each allocation costs the host a microsecond.
Tensor allocate_statistics(jit::AttentionOperands& operands, const Place& place) {
  const int64_t rows = operands.sums.sizes[0] * operands.sums.strides[0];
  TensorArgument both{.dtype = DType::Float32, .rank = 1, .sizes = {2 * rows}, .strides = {1}};
  Tensor tensor = allocate(both, place);
  operands.maxima.data = both.data;
  operands.sums.data = static_cast<float*>(both.data) + rows;
  return tensor;
}

// To autograd and to tracers this is a composite over the inner operator, in Python.
// Every other call comes straight here, which saves a second dispatch and needs no Python.
std::tuple<Tensor> flash_attn(const ScoreOptions& scores, const Tensor& q, const Tensor& k,
                              const Tensor& v, const OptionalTensor& mask, double dropout_p,
                              bool is_causal, std::optional<double> scale, bool lower_right,
                              const WindowSize& window_size, const OptionalTensor& sinks) {
  OptionalTensor seed;
  if (needs_seed(dropout_p)) seed = draw_seed(Input("flash_attn", "q", q).place);
  AttentionInputs inputs("flash_attn", {q, k, v, mask, dropout_p, seed, is_causal, scale,
                                        lower_right, scores, window_size, sinks});
  Tensor out = allocate(inputs.operands.out, inputs.q.place);
  const Tensor unread = allocate_statistics(inputs.operands, inputs.q.place);
  inputs.attend();
  return out;
}

const Operator kPublic = with_score_options<flash_attn>(
    "flash_attn(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, *, float? scale=None, bool lower_right=False, int[]? "
    "window_size=None, float softcap=0.0, Tensor? alibi_slopes=None, Tensor? sinks=None) -> "
    "Tensor");
const Operator kForward = with_score_options<flash_attn_forward>(
    "flash_attn_forward(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float dropout_p, "
    "Tensor? seed, bool is_causal, float? scale, bool lower_right=False, SymInt[]? "
    "window_size=None, float softcap=0.0, Tensor? alibi_slopes=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0, Tensor? block_table=None, Tensor? "
    "sinks=None, bool deterministic=False, Tensor? k_descale=None, Tensor? v_descale=None) "
    "-> (Tensor out, Tensor maxima, Tensor sums)");
const Operator kBackward = with_score_options<flash_attn_backward>(
    "flash_attn_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, "
    "Tensor maxima, Tensor sums, Tensor? attn_mask, float dropout_p, Tensor? seed, "
    "bool is_causal, float? scale, bool lower_right, bool mask_grad, bool deterministic, Tensor? "
    "grad_sums=None, SymInt[]? window_size=None, float softcap=0.0, Tensor? alibi_slopes=None, "
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0) "
    "-> (Tensor dq, Tensor dk, Tensor dv, Tensor dmask)");

}  // namespace
}  // namespace tlt::ops
