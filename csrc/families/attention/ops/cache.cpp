// The operator behind flash_attn_with_kvcache: one step of decoding.
#include <torch/csrc/stable/library.h>

#include "families/attention/append.h"
#include "families/attention/ops/inputs.h"
#include "ops/destination.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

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
          one_each("cache_leftpad", pads), lengths ? 0 : capacity_of(inputs.operands)};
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

jit::Rotation checked_rotation(const Tensor& cos, const Tensor& sin, const Input& q) {
  constexpr const char* kDimensions = "(positions, rotary size / 2)";
  const Input cosines =
      checked_input(q, "rotary_cos", cos, {q.dtype, DType::Float32}, {-1, -1}, kDimensions);
  require(cosines.sizes[0] > 0 && 2 * cosines.sizes[1] <= q.sizes[kHeadSize], kName,
          ": rotary_cos has shape ", cosines.shape(), ". Give it at least 1 row, and at most ",
          q.sizes[kHeadSize] / 2, " columns, half the head size.");
  return {cosines,
          checked_input(q, "rotary_sin", sin, {cosines.dtype}, {cosines.sizes[0], cosines.sizes[1]},
                        kDimensions),
          layout_like(q, q.sizes[kHeadSize])};
}

std::tuple<Tensor, Tensor, Tensor> flash_attn_with_kvcache(
    const ScoreOptions& scores, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
    const OptionalTensor& k, const OptionalTensor& v, const OptionalTensor& rotary_cos,
    const OptionalTensor& rotary_sin, const OptionalTensor& cache_seqlens,
    const OptionalTensor& cache_batch_idx, const OptionalTensor& cache_leftpad,
    const OptionalTensor& block_table, std::optional<double> scale, bool causal,
    const WindowSize& window_size, bool rotary_interleaved, int64_t num_splits,
    const OptionalTensor& sinks) {
  const AttentionOptions options{.scores = scores,
                                 .window_size = given(window_size),
                                 .sinks = given(sinks),
                                 .block_table = given(block_table),
                                 .is_cached = true};
  const OptionalTensor none;
  AttentionInputs inputs(kName, {q, k_cache, v_cache, none, 0, none, causal, scale, true, options},
                         kLargestHead);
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
  TensorArgument new_k;
  TensorArgument new_v;
  if (k && v) {
    new_k = checked_tokens("k", *k, -1, inputs.q, inputs.k);
    new_v = checked_tokens("v", *v, new_k.sizes[kLength], inputs.q, inputs.v);
    use.appended = new_k.sizes[kLength];
    require(use.appended <= capacity_of(step) || new_k.is_empty(), kName, ": k has ", use.appended,
            " new tokens, and the cache's capacity is ", capacity_of(step), ". Give it more room.");
  }
  use.is_checked = k || inputs.q.sizes[kLength] > kMostDecodedQueries;
  step.cache = use;
  step.splits = num_splits;

  const Place& place = inputs.q.place;
  std::optional<jit::Rotation> rotation;
  OptionalTensor turned_q;
  if (rotary_cos && rotary_sin) {
    rotation = checked_rotation(*rotary_cos, *rotary_sin, inputs.q);
    require(use.appended <= rotation->cosines.sizes[0], kName, ": k has ", use.appended,
            " new tokens, and rotary_cos has ", rotation->cosines.sizes[0],
            " rows. Give it more rows.");
    rotation->interleaved = rotary_interleaved;
    rotation->queries_advance = step.causal || step.window;
    turned_q = allocate(rotation->turned_q, place);
  }
  TensorArgument out = with_heads_and_length_swapped(step.out);
  set_contiguous_strides(out);
  std::tuple results{allocate(out, place), allocate(step.maxima, place),
                     allocate(step.sums, place)};
  step.out = with_heads_and_length_swapped(out);

  DeviceExecutor executor(place);
  if (k) {
    jit::append_to_cache(step, new_k, new_v, rotation, executor);
  } else if (use.is_checked) {
    jit::check_cache(step, executor);
  }
  if (rotation && rotation->cosines.sizes[1] > 0) step.q = rotation->turned_q;
  if (!step.sums.is_empty()) jit::attention_forward(step, executor);
  return results;
}

// Exported programs hold the schemas, so they only ever grow at their ends.
const Schema kSchema(
    "flash_attn_with_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, "
    "Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_seqlens, "
    "Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, float? scale, "
    "bool causal, SymInt[]? window_size, float softcap, bool rotary_interleaved, "
    "Tensor? alibi_slopes, int num_splits, Tensor? sinks) "
    "-> (Tensor out, Tensor maxima, Tensor sums)");

void add_kernels(auto& library) {
  library.impl("flash_attn_with_kvcache", boxed<flash_attn_with_kvcache, kSchema>);
}

STABLE_TORCH_LIBRARY_FRAGMENT(tilelang, library) { library.def(kSchema.text()); }
STABLE_TORCH_LIBRARY_IMPL(tilelang, CPU, library) { add_kernels(library); }
STABLE_TORCH_LIBRARY_IMPL(tilelang, CUDA, library) { add_kernels(library); }

}  // namespace
}  // namespace tlt::ops
