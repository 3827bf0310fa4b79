// Checking what a language model adds to plain attention.
#include <algorithm>
#include <cfloat>

#include "families/attention/ops/inputs.h"

namespace tlt::ops {
namespace {

/// A bound on the right makes the call causal, with its diagonal moved by that much.
void add_window(const std::vector<int64_t>& size, const Input& q,
                jit::AttentionOperands& operands) {
  require(size.size() == 2, q.operator_name, ": window_size is ", Shape{size},
          ". Give (left, right), with -1 for no bound.");
  const int64_t left = size[0];
  const int64_t right = operands.causal ? 0 : size[1];
  operands.causal = right >= 0;
  if (left < 0 && right <= 0) return;
  operands.window = {left < 0 ? jit::kLongestSequence : std::min(left, jit::kLongestSequence),
                     std::clamp<int64_t>(right, 0, jit::kLongestSequence)};
}

jit::PackedBatch checked_batch(const AttentionArguments& options, const Input& q) {
  require(options.cu_seqlens_q && options.cu_seqlens_k, q.operator_name,
          ": only one of cu_seqlens_q and cu_seqlens_k is given. Pass both.");
  q.require_shape(q.sizes[kBatch] == 1, ". Give packed sequences a batch size of 1.");
  const Input queries = checked_input(q, "cu_seqlens_q", *options.cu_seqlens_q, {DType::Int32},
                                      {-1}, "(sequences + 1)");
  require(queries.sizes[0] > 0, q.operator_name, ": cu_seqlens_q is empty. Start it with a zero.");
  return {queries,
          checked_input(q, "cu_seqlens_k", *options.cu_seqlens_k, {DType::Int32},
                        {queries.sizes[0]}, "(sequences + 1)"),
          options.max_seqlen_q};
}

/// As (sequences, heads, queries), from a tensor that has at least the heads.
TensorArgument for_each_query(const Input& values, int64_t sequences, const Input& q) {
  return {
      .data = values.data,
      .dtype = values.dtype,
      .rank = 3,
      .sizes = {sequences, q.sizes[kHeads], q.sizes[kLength]},
      .strides = {values.rank == 2 ? values.strides[0] : 0, values.strides[values.rank - 1], 0}};
}

jit::Closure checked_option(const ScoreOption& option, int64_t sequences, const Input& q) {
  const char* name = option.function->name.data();  // A literal, so it ends in a zero.
  if (!option.tensor) {
    if (!(option.number >= FLT_MIN && option.number <= FLT_MAX)) {
      fail(q.operator_name, ": ", name, " is ", std::to_string(option.number),
           ". Pass a positive float32, or 0 for none.");
    }
    return {option.function, {.real = option.number}};
  }
  const int64_t heads = q.sizes[kHeads];
  const Input values =
      option.tensor->dim() == 2
          ? checked_input(q, name, *option.tensor, {DType::Float32}, {sequences, heads},
                          "(batch, heads)")
          : checked_input(q, name, *option.tensor, {DType::Float32}, {heads}, "(heads)");
  return {.function = option.function, .tensor = for_each_query(values, sequences, q)};
}

/// As (sequences, KV heads).
std::optional<TensorArgument> checked_scales(const char* name, const OptionalTensor& tensor,
                                             int64_t sequences, const TensorArgument& cache,
                                             const Input& q) {
  if (!tensor) return std::nullopt;
  require(is_float8(cache.dtype), q.operator_name, ": ", name, " is given for a cache of dtype ",
          cache.dtype, ". Pass it only with one of 8-bit floats.");
  const Input given = q.sibling(name, *tensor, {DType::Float32});
  TensorArgument scales{.data = given.data,
                        .dtype = given.dtype,
                        .rank = 2,
                        .sizes = {sequences, cache.sizes[kHeads]}};
  bool broadcasts = given.rank <= 2;
  for (int from = 0, to = 2 - given.rank; broadcasts && to < 2; ++from, ++to) {
    broadcasts = given.sizes[from] == scales.sizes[to] || given.sizes[from] == 1;
    scales.strides[to] = given.sizes[from] == 1 ? 0 : given.strides[from];
  }
  given.require_shape(broadcasts, ". Give it one that broadcasts to (batch, KV heads), which is ",
                      Shape{scales.used_sizes()}, " here.");
  return scales;
}

}  // namespace

void add_options(const AttentionArguments& options, const Input& q,
                 jit::AttentionOperands& operands) {
  if (options.window_size) add_window(*options.window_size, q, operands);
  if (options.cu_seqlens_q || options.cu_seqlens_k) {
    require(!operands.mask, q.operator_name,
            ": attn_mask is given with packed sequences. Leave it out.");
    operands.packed = checked_batch(options, q);
  }

  const int64_t sequences = operands.packed ? operands.packed->sequences() : q.sizes[kBatch];
  for (const ScoreOption& option : options.scores)
    operands.score_options.push_back(checked_option(option, sequences, q));
  if (options.sinks) {
    operands.sinks = for_each_query(
        checked_input(q, "sinks", *options.sinks, kFloats, {q.sizes[kHeads]}, "(heads)"), 1, q);
  }
  operands.k_scales = checked_scales("k_descale", options.k_descale, sequences, operands.k, q);
  operands.v_scales = checked_scales("v_descale", options.v_descale, sequences, operands.v, q);
  require(!is_float8(operands.k.dtype) || operands.dropout == 0, q.operator_name,
          ": dropout_p is given with an 8-bit cache. Pass 0.");
  if (options.block_table) {
    require(options.is_cached || (operands.packed && operands.lower_right), q.operator_name,
            ": block_table is given without lengths. Pass cu_seqlens_k, and lower_right=True.");
    operands.pages = checked_input(q, "block_table", *options.block_table, {DType::Int32},
                                   {sequences, -1}, "(batch, pages)");
    require(operands.k.sizes[kLength] > 0, q.operator_name, ": a page has 0 slots. Give it some.");
  }
  if (operands.window || operands.packed || options.is_cached) {
    const int64_t longest = std::max(q.sizes[kLength], operands.capacity());
    require(longest <= jit::kLongestSequence, q.operator_name, ": a length is ", longest,
            "; with these options the limit is ", jit::kLongestSequence, ". Split the call.");
  }
}

}  // namespace tlt::ops
