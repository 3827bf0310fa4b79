// The operators of multi-head latent attention: decoding, sparse prefill, and appending to a cache.
#include <algorithm>
#include <cmath>

#include "families/mla/calls.h"
#include "kernels/latent_cache.h"
#include "ops/destination.h"
#include "ops/operator.h"

namespace tlt::ops {
namespace {

using kernels::latent_cache::kScaledColumns;

// A block holds a tile of whole rows, and its registers hold whole results.
constexpr int64_t kMostValueSize = 512;
constexpr int64_t kMostHeadSize = 576;

constexpr DTypes kCacheTypes{DType::Float16, DType::BFloat16, DType::Float32,
                             DType::Float8,  DType::UInt8,    DType::Int8};

TensorArgument swapped_with_next(TensorArgument tensor, int dimension) {
  std::swap(tensor.sizes.at(dimension), tensor.sizes.at(dimension + 1));
  std::swap(tensor.strides.at(dimension), tensor.strides.at(dimension + 1));
  return tensor;
}

/// The last dimension of `model` is the head size.
void check_sizes(const Input& model, const char* name, int64_t value_size) {
  const int64_t head_size = model.sizes[model.rank - 1];
  model.require_shape(head_size <= kMostHeadSize, ". Give it a head size of at most ",
                      kMostHeadSize, ".");
  const int64_t most = std::min(head_size, kMostValueSize);
  require(value_size >= 1 && value_size <= most, model.operator_name, ": ", name, " is ",
          value_size, ", and the head size is ", head_size, ". Pass 1 to ", most, ".");
}

/// Its 4-byte scales and its rotary part are read in place.
void check_scaled(const Input& cache, const Input& model, int64_t value_size) {
  const int64_t head_size = model.sizes[model.rank - 1];
  require(value_size % kScaledColumns == 0, cache.operator_name, ": head_dim_v is ", value_size,
          ". With an 8-bit cache, pass a multiple of ", kScaledColumns, ".");
  const int64_t bytes = jit::scaled_row_bytes(head_size, value_size, model.dtype);
  cache.require_shape(cache.sizes[3] == bytes, ". Give an 8-bit cache rows of ", bytes, " bytes.");
  const auto is_aligned = [&](int i) { return cache.sizes[i] <= 1 || cache.strides[i] % 4 == 0; };
  require(
      cache.strides[3] == 1 && is_aligned(0) && is_aligned(1) &&
          reinterpret_cast<uintptr_t>(cache.data) % 4 == 0,
      cache.operator_name,
      ": k_cache has 8 bits, so each row must be contiguous and start on a multiple of 4 bytes.");
}

jit::LatentCache checked_cache(const Input& model, const Tensor& tensor, int64_t value_size) {
  check_sizes(model, "head_dim_v", value_size);
  const Input cache = model.sibling("k_cache", tensor, kCacheTypes);
  cache.require_shape(cache.rank == 4 && cache.sizes[1] > 0 && cache.sizes[2] == 1,
                      ". Give it (pages, page size, 1, row), with at least one slot in a page.");
  if (size_in_bytes(cache.dtype) == 1) {
    check_scaled(cache, model, value_size);
  } else {
    cache.require_same_kind_as(model);
    cache.require_shape(cache.sizes[3] == model.sizes[model.rank - 1], " and ", model.name,
                        " has shape ", model.shape(), ". Give them one head size.");
  }
  return jit::LatentCache::of(swapped_with_next(cache, 1), value_size, model.dtype);
}

/// A cache whose rows' latent and rotary parts are two tensors.
jit::LatentCache checked_parts(const Input& q, const Tensor& k_cache, const Tensor& k_rotary,
                               int64_t value_size) {
  check_sizes(q, "head_dim_v", value_size);
  const Input latents =
      checked_input(q, "k_cache", k_cache, {q.dtype}, {-1, -1, 1, value_size},
                    "(pages, page size, 1, head_dim_v), as k_rotary has the rest");
  latents.require_shape(latents.sizes[1] > 0, ". Give it at least one slot in a page.");
  const Input rotaries =
      checked_input(q, "k_rotary", k_rotary, {q.dtype},
                    {latents.sizes[0], latents.sizes[1], 1, q.sizes[3] - value_size},
                    "(pages, page size, 1, head size - head_dim_v)");
  return {swapped_with_next(latents, 1), swapped_with_next(rotaries, 1)};
}

double checked_scale(const Input& q, const char* name, double scale) {
  require(std::isfinite(static_cast<float>(scale)), q.operator_name, ": ", name, " is ",
          std::to_string(scale), ". Pass a finite number.");
  return scale;
}

/// A contiguous tensor, whose layout goes to `made`.
Tensor allocate_as(TensorArgument& made, DType dtype, std::initializer_list<int64_t> sizes,
                   const Place& place) {
  made = {.dtype = dtype, .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, made.sizes.begin());
  set_contiguous_strides(made);
  return allocate(made, place);
}

/// With a dimension of size 1 before `dimension`.
TensorArgument unsqueezed(TensorArgument tensor, int dimension) {
  for (int i = tensor.rank++; i > dimension; --i) {
    tensor.sizes.at(i) = tensor.sizes.at(i - 1);
    tensor.strides.at(i) = tensor.strides.at(i - 1);
  }
  tensor.sizes.at(dimension) = 1;
  return tensor;
}

void attend(const jit::LatentAttention& operands, const Input& q) {
  q.require_shape(operands.q.sizes[1] * operands.q.sizes[2] <= jit::kMaxSize,
                  ", which is too many rows. Split the call.");
  DeviceExecutor executor(q.place);
  if (!operands.lse.is_empty()) jit::latent_attention(operands, executor);
}

std::tuple<Tensor, Tensor> mla_decode(const Tensor& q_tensor, const Tensor& k_cache,
                                      const OptionalTensor& block_table,
                                      const OptionalTensor& cache_seqlens, int64_t head_dim_v,
                                      std::optional<double> softmax_scale, bool causal,
                                      const OptionalTensor& indices,
                                      const OptionalTensor& k_rotary) {
  const Input q("mla_decode", "q", q_tensor);
  q.require_shape(q.rank == 4, ". Give it (batch, tokens, heads, head size).");
  const auto [batch, tokens, heads] = std::tuple{q.sizes[0], q.sizes[1], q.sizes[2]};
  jit::LatentAttention operands{.q = q,
                                .cache = k_rotary ? checked_parts(q, k_cache, *k_rotary, head_dim_v)
                                                  : checked_cache(q, k_cache, head_dim_v)};
  operands.scale =
      checked_scale(q, "softmax_scale", softmax_scale.value_or(1 / std::sqrt(q.sizes[3])));
  operands.causal = causal;
  if (indices) {
    require(!causal, "mla_decode: causal is set with indices. Leave later keys out of indices.");
    const Input chosen = checked_input(q, "indices", *indices, {DType::Int32}, {batch, tokens, -1},
                                       "(batch, tokens, chosen)");
    chosen.require_shape(tokens * chosen.sizes[2] <= jit::kMaxSize,
                         ", which is too many for one sequence. Split the call.");
    operands.indices = chosen;
    operands.checks_indices = true;
  } else {
    require(block_table && cache_seqlens,
            "mla_decode: ", block_table ? "cache_seqlens" : "block_table",
            " is None. Pass it, or indices.");
    const Input pages = checked_input(q, "block_table", *block_table, {DType::Int32}, {batch, -1},
                                      "(batch, pages of a sequence)");
    pages.require_shape(pages.sizes[1] * operands.cache.latents.sizes[2] <= jit::kMaxSize,
                        ", which is room for more than ", jit::kMaxSize, " keys. Narrow it.");
    operands.pages = pages;
    operands.lengths =
        checked_input(q, "cache_seqlens", *cache_seqlens, {DType::Int32}, {batch}, "(batch)");
  }
  std::tuple results{
      allocate_as(operands.out, q.dtype, {batch, tokens, heads, head_dim_v}, q.place),
      allocate_as(operands.lse, DType::Float32, {batch, heads, tokens}, q.place)};
  operands.lse = operands.lse.transposed_if(true);
  attend(operands, q);
  return results;
}

std::tuple<Tensor, Tensor, Tensor> mla_sparse_prefill(const Tensor& q_tensor, const Tensor& kv,
                                                      const Tensor& indices, double sm_scale,
                                                      int64_t d_v) {
  const Input q("mla_sparse_prefill", "q", q_tensor);
  q.require_shape(q.rank == 3, ". Give it (tokens, heads, head size).");
  check_sizes(q, "d_v", d_v);
  const auto [tokens, heads] = std::pair{q.sizes[0], q.sizes[1]};
  const Input rows =
      checked_input(q, "kv", kv, {q.dtype}, {-1, 1, q.sizes[2]}, "(keys, 1, head size)");
  const Input chosen =
      checked_input(q, "indices", indices, {DType::Int32}, {tokens, 1, -1}, "(tokens, 1, chosen)");
  jit::LatentAttention operands{.q = unsqueezed(q, 0),
                                .cache = jit::LatentCache::of(unsqueezed(rows, 1), d_v, q.dtype),
                                .indices = swapped_with_next(chosen, 0),
                                .scale = checked_scale(q, "sm_scale", sm_scale)};
  TensorArgument maxima;
  std::tuple results{allocate_as(operands.out, q.dtype, {tokens, heads, d_v}, q.place),
                     allocate_as(maxima, DType::Float32, {tokens, heads}, q.place),
                     allocate_as(operands.lse, DType::Float32, {tokens, heads}, q.place)};
  operands.out = unsqueezed(operands.out, 0);
  operands.lse = unsqueezed(operands.lse, 0);
  operands.maxima = unsqueezed(maxima, 0);
  attend(operands, q);
  return results;
}

void mla_append(const Tensor& k_cache, const Tensor& rows_tensor, const Tensor& slots_tensor,
                int64_t head_dim_v) {
  const Input rows("mla_append", "rows", rows_tensor);
  rows.require_shape(rows.rank == 2, ". Give it (tokens, head size).");
  const jit::LatentCache cache = checked_cache(rows, k_cache, head_dim_v);
  for (int i = 0; i < cache.latents.rank; ++i) {
    require(
        cache.latents.strides[i] != 0 || cache.latents.sizes[i] <= 1,
        "mla_append: k_cache is expanded, so appending would write one element twice. Clone it.");
  }
  const Input slots = checked_input(rows, "slots", slots_tensor, {DType::Int32, DType::Int64},
                                    {rows.sizes[0]}, "(tokens)");
  DeviceExecutor executor(rows.place);
  if (!rows.is_empty()) jit::append_latents(cache, rows, slots, executor);
}

const Operator kDecode(
    "mla_decode(Tensor q, Tensor k_cache, Tensor? block_table, Tensor? cache_seqlens, "
    "int head_dim_v, float? softmax_scale=None, bool causal=False, Tensor? indices=None, "
    "Tensor? k_rotary=None) "
    "-> (Tensor out, Tensor lse)",
    TORCH_BOX(&mla_decode));
const Operator kSparsePrefill(
    "mla_sparse_prefill(Tensor q, Tensor kv, Tensor indices, float sm_scale, int d_v=512) "
    "-> (Tensor out, Tensor max_logits, Tensor lse)",
    TORCH_BOX(&mla_sparse_prefill));
const Operator kAppend(
    "mla_append(Tensor(a!) k_cache, Tensor rows, Tensor slots, int head_dim_v=512) -> ()",
    TORCH_BOX(&mla_append));

}  // namespace
}  // namespace tlt::ops
