// The operator behind flash_attn_with_kvcache: one step of decoding.
#include "families/attention/ops/inputs.h"
#include "kernels/append_to_cache.h"
#include "ops/destination.h"

namespace tlt::ops {
namespace {

using kernels::append_to_cache::AppendToCache;

constexpr const char* kName = "flash_attn_with_kvcache";

/// A step of more queries is bound by arithmetic. It can afford a launch for the cache's checks,
/// better than the registers that they would take from attention.
constexpr int64_t kMostDecodedQueries = 16;

jit::CacheUse checked_use(const AttentionInputs& inputs, const OptionalTensor& lengths,
                          const OptionalTensor& items, const OptionalTensor& pads) {
  const int64_t batch = inputs.q.sizes[kBatch];
  const auto one_each = [&](const char* name,
                            const OptionalTensor& tensor) -> std::optional<TensorArgument> {
    if (!tensor) return std::nullopt;
    return checked_input(inputs.q, name, *tensor, {DType::Int32}, {batch}, "(batch)");
  };
  if (inputs.operands.pages) {
    require(!items && !pads, kName, ": ", items ? "cache_batch_idx" : "cache_leftpad",
            " is given with block_table. Pass only one of them.");
  } else {
    require(items || inputs.k.sizes[kBatch] >= batch, kName, ": k_cache has a batch size of ",
            inputs.k.sizes[kBatch], " and q of ", batch,
            ". Give it at least q's, or pass cache_batch_idx.");
  }
  return {one_each("cache_seqlens", lengths), one_each("cache_batch_idx", items),
          one_each("cache_leftpad", pads), lengths ? 0 : inputs.operands.capacity()};
}

/// `tokens` may be -1, for any number.
TensorArgument checked_tokens(const char* name, const Tensor& tensor, int64_t tokens,
                              const Input& q, const Input& cache) {
  for (int dimension = 0; dimension < cache.rank; ++dimension) {
    require(cache.strides[dimension] != 0 || cache.sizes[dimension] <= 1 || cache.is_empty(), kName,
            ": ", cache.name,
            " is expanded, so appending would write one element twice. Clone it.");
  }
  return with_heads_and_length_swapped(
      checked_input(q, name, tensor, {q.dtype},
                    {q.sizes[kBatch], tokens, cache.sizes[kHeads], cache.sizes[kHeadSize]},
                    "(batch, new tokens, KV heads, head size)"));
}

/// A call that checks the lengths, items and pages for the attention that follows. It has no new
/// tokens and no rotation yet.
AppendToCache empty_append(const jit::AttentionOperands& step, const jit::CacheUse& use) {
  const auto no_tokens = [&](TensorArgument cache) {
    cache.sizes[kBatch] = step.q.sizes[kBatch];
    cache.sizes[kLength] = 0;
    cache.dtype = step.q.dtype;
    return cache;
  };
  return {.k = no_tokens(step.k),
          .v = no_tokens(step.v),
          .k_cache = step.k,
          .v_cache = step.v,
          .lengths = use.lengths,
          .items = use.items,
          .pages = step.pages,
          .q = step.q,
          .pads = use.pads,
          .k_scales = step.k_scales,
          .v_scales = step.v_scales,
          .query_step = 1,
          .appended = use.appended,
          .reach = step.window.value_or(jit::Window{}).left,
          .checks = 1,
          .writes = 1,
          .page_size = step.pages ? step.k.sizes[kLength] : 1,
          .interleaved = true};
}

/// Gives the tensor that takes the rotated queries.
Tensor add_rotation(AppendToCache& call, const Tensor& cos, const Tensor& sin, const Input& q) {
  constexpr const char* kDimensions = "(positions, rotary size / 2)";
  const Input cosines =
      checked_input(q, "rotary_cos", cos, {q.dtype, DType::Float32}, {-1, -1}, kDimensions);
  const int64_t rows = cosines.sizes[0];
  cosines.require_shape(rows > 0 && 2 * cosines.sizes[1] <= q.sizes[kHeadSize],
                        ". Give it at least 1 row, and at most ", q.sizes[kHeadSize] / 2,
                        " columns, half the head size.");
  call.cosines = cosines;
  call.sines =
      checked_input(q, "rotary_sin", sin, {cosines.dtype}, {rows, cosines.sizes[1]}, kDimensions);
  require(call.appended <= rows, kName, ": k has ", call.appended,
          " new tokens, and rotary_cos has ", rows, " rows. Give it more rows.");
  call.turned_q = layout_like(q, q.sizes[kHeadSize]);
  return allocate(call.turned_q, q.place);
}

/// An abort on a GPU ends the use of its memory. Elsewhere the caches outlive a refused call, so
/// nothing is written until every sequence has passed.
void launch_append(AppendToCache& call, jit::Executor& executor) {
  const jit::Device& device = executor.device();
  if (device.target->platform == Platform::Cpu || device.simulated) {
    call.writes = 0;
    call.launch(executor);
    std::swap(call.checks, call.writes);
  }
  call.launch(executor);
}

std::tuple<Tensor, Tensor, Tensor> flash_attn_with_kvcache(
    const ScoreOptions& scores, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
    const OptionalTensor& k, const OptionalTensor& v, const OptionalTensor& rotary_cos,
    const OptionalTensor& rotary_sin, const OptionalTensor& cache_seqlens,
    const OptionalTensor& cache_batch_idx, const OptionalTensor& cache_leftpad,
    const OptionalTensor& block_table, std::optional<double> scale, bool causal,
    const WindowSize& window_size, bool rotary_interleaved, int64_t num_splits,
    const OptionalTensor& sinks, const OptionalTensor& k_descale, const OptionalTensor& v_descale) {
  AttentionInputs inputs(kName, {.q = q,
                                 .k = k_cache,
                                 .v = v_cache,
                                 .is_causal = causal,
                                 .scale = scale,
                                 .lower_right = true,
                                 .scores = scores,
                                 .window_size = window_size,
                                 .sinks = sinks,
                                 .block_table = block_table,
                                 .k_descale = k_descale,
                                 .v_descale = v_descale,
                                 .is_cached = true});
  require(k.has_value() == v.has_value(), kName, ": only one of k and v is given. Pass both.");
  require(rotary_cos.has_value() == rotary_sin.has_value(), kName,
          ": only one of rotary_cos and rotary_sin is given. Pass both.");
  require(k || !rotary_cos, kName,
          ": rotary_cos is given without k and v. Pass the new tokens too.");
  require(cache_seqlens || !k, kName,
          ": k is given without cache_seqlens. Say where to append it.");
  require(num_splits >= 0, kName, ": num_splits is ", num_splits, ". Pass 0 for the default.");

  jit::AttentionOperands& step = inputs.operands;
  jit::CacheUse use = checked_use(inputs, cache_seqlens, cache_batch_idx, cache_leftpad);
  AppendToCache append = empty_append(step, use);
  if (k && v) {
    append.k = checked_tokens("k", *k, -1, inputs.q, inputs.k);
    use.appended = append.appended = append.k.sizes[kLength];
    append.v = checked_tokens("v", *v, use.appended, inputs.q, inputs.v);
    require(use.appended <= step.capacity() || append.k.is_empty(), kName, ": k has ", use.appended,
            " new tokens, and the cache's capacity is ", step.capacity(), ". Give it more room.");
  }
  use.is_checked = k || inputs.q.sizes[kLength] > kMostDecodedQueries;
  step.cache = use;
  step.splits = num_splits;

  const Place& place = inputs.q.place;
  OptionalTensor turned_q;
  if (rotary_cos && rotary_sin) {
    turned_q = add_rotation(append, *rotary_cos, *rotary_sin, inputs.q);
    append.interleaved = rotary_interleaved;
    // Without a diagonal, all queries have the first new key's position.
    append.query_step = step.causal || step.window ? 1 : 0;
  }
  TensorArgument out = with_heads_and_length_swapped(step.out);
  set_contiguous_strides(out);
  std::tuple results{allocate(out, place), allocate(step.maxima, place),
                     allocate(step.sums, place)};
  step.out = with_heads_and_length_swapped(out);

  DeviceExecutor executor(place);
  if (use.is_checked) launch_append(append, executor);
  if (append.cosines.sizes[1] > 0) step.q = append.turned_q;
  if (!step.sums.is_empty()) jit::attention_forward(step, executor);
  return results;
}

const Operator kOperator = with_score_options<flash_attn_with_kvcache>(
    "flash_attn_with_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, "
    "Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_seqlens, "
    "Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, float? scale, "
    "bool causal, SymInt[]? window_size, float softcap, bool rotary_interleaved, "
    "Tensor? alibi_slopes, int num_splits, Tensor? sinks, Tensor? k_descale=None, "
    "Tensor? v_descale=None) "
    "-> (Tensor out, Tensor maxima, Tensor sums)");

}  // namespace
}  // namespace tlt::ops
