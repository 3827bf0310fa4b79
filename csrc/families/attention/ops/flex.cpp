// The inner operators of FlexAttention. user_functions.h says what their two texts hold.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "families/attention/ops/inputs.h"
#include "ops/operator.h"

namespace tlt::ops {
namespace {

constexpr const char* kFlexName = "flex_attention";
constexpr DTypes kCapturable{DType::Bool,    DType::Int8,     DType::UInt8,
                             DType::Int16,   DType::Int32,    DType::Int64,
                             DType::Float16, DType::BFloat16, DType::Float32};

/// AOTInductor passes None for an empty list, so the first of `captured` is not used, the first
/// two `integers` are a block's rows and columns, and the first of `reals` is the scale.
struct FlexArguments {
  std::string score;
  std::string mask;
  const std::vector<Tensor>& captured;
  const std::vector<int64_t>& integers;
  const std::vector<double>& reals;
  const OptionalTensor& counts;
  const OptionalTensor& indices;
  const OptionalTensor& full_counts;
  const OptionalTensor& full_indices;
};

jit::Captures checked_captures(const FlexArguments& arguments, const Input& q) {
  jit::Captures captures{.integers = arguments.integers.size() - 2};
  for (const Tensor& tensor : std::span(arguments.captured).subspan(1)) {
    const Input input = q.sibling("a captured tensor", tensor, kCapturable);
    input.require_shape(input.rank > 0, ". Give it a dimension.");
    const int last = input.rank - 1;
    const bool is_packed = input.strides.at(last) == 1 || input.sizes.at(last) <= 1;
    jit::Operand& operand = captures.tensors.emplace_back(input);
    if (is_packed) {
      operand.strides.at(last) = 1;
      operand.known.unit_dimension = static_cast<int8_t>(last);
    }
  }
  for (const int64_t integer : std::span(arguments.integers).subspan(2)) {
    require(std::in_range<int32_t>(integer), kFlexName, ": the integer ", integer, " is no int32.");
    captures.numbers.push_back({.integer = integer});
  }
  for (const double real : std::span(arguments.reals).subspan(1))
    captures.numbers.push_back({.real = real});
  return captures;
}

/// The part of a list that the call uses. Its items and heads are those of `counts`, if given.
TensorArgument checked_list(const char* name, const OptionalTensor& tensor, int rank,
                            const Input& q, int64_t block_rows,
                            const TensorArgument* counts = nullptr) {
  if (!tensor) fail(kFlexName, ": the BlockMask lacks ", name, ".");
  Input list = q.sibling(name, *tensor, {DType::Int32});
  const std::array needed{q.sizes[kBatch], q.sizes[kHeads], ceil_div(q.sizes[kLength], block_rows)};
  TensorArgument used = list;
  bool fits = list.rank == rank;
  for (const int dimension : {kBatch, kHeads, kLength}) {
    const bool is_shared = dimension != kLength && list.sizes.at(dimension) == 1;
    used.sizes.at(dimension) = is_shared ? 1 : needed.at(dimension);
    fits &= list.sizes.at(dimension) >= used.sizes.at(dimension) &&
            (counts == nullptr || counts->sizes.at(dimension) == used.sizes.at(dimension));
  }
  list.require_shape(fits, ", and q needs lists for ", Shape{needed},
                     " items, heads and rows of blocks. Make the BlockMask for these, or with 1 "
                     "item or head.");
  return used;
}

jit::BlockLists checked_lists(const FlexArguments& arguments, const Input& q) {
  jit::BlockLists lists{.rows = arguments.integers[0], .columns = arguments.integers[1]};
  require(
      std::min(lists.rows, lists.columns) > 0 && std::max(lists.rows, lists.columns) <= INT32_MAX,
      kFlexName, ": BLOCK_SIZE is (", lists.rows, ", ", lists.columns, "). Give positive int32s.");
  lists.counts = checked_list("kv_num_blocks", arguments.counts, 3, q, lists.rows);
  const auto beside = [&](const char* name, const OptionalTensor& tensor, int rank) {
    return checked_list(name, tensor, rank, q, lists.rows, &lists.counts);
  };
  lists.indices = beside("kv_indices", arguments.indices, 4);
  if (arguments.full_counts || arguments.full_indices) {
    lists.full_counts = beside("full_kv_num_blocks", arguments.full_counts, 3);
    lists.full_indices = beside("full_kv_indices", arguments.full_indices, 4);
  }
  return lists;
}

double scale_of(const FlexArguments& arguments) {
  require(!arguments.captured.empty() && arguments.integers.size() >= 2 && !arguments.reals.empty(),
          kFlexName, " got too few arguments. Call tilelang_torch.flex_attention.");
  return arguments.reals[0];
}

struct FlexInputs : AttentionInputs {
  FlexInputs(const Tensor& query, const Tensor& key, const Tensor& value,
             const FlexArguments& arguments, int64_t largest_head = 512)
      : AttentionInputs(kFlexName,
                        {query,
                         key,
                         value,
                         kNone,
                         0,
                         kNone,
                         false,
                         scale_of(arguments),
                         false,
                         {},
                         std::nullopt,
                         kNone},
                        largest_head),
        flex{checked_captures(arguments, q)} {
    if (arguments.counts) flex.lists = checked_lists(arguments, q);
    try {
      flex.functions = &jit::UserFunctions::of(arguments.score, arguments.mask, flex.captures);
    } catch (const UserError& error) {
      fail(kFlexName, " cannot take these functions: ", error.what());
    }
    if (flex.functions->changes_scores) operands.score_options = {{&flex.functions->score}};
    operands.flex = &flex;
  }

  jit::Flex flex;
};

Results forward(const Tensor& q, const Tensor& k, const Tensor& v, StringHandle score,
                StringHandle mask, const std::vector<Tensor>& captured,
                const std::vector<int64_t>& integers, const std::vector<double>& reals,
                const OptionalTensor& counts, const OptionalTensor& indices,
                const OptionalTensor& full_counts, const OptionalTensor& full_indices,
                bool exact_maxima) {
  FlexInputs inputs(q, k, v,
                    {take_string(score), take_string(mask), captured, integers, reals, counts,
                     indices, full_counts, full_indices});
  inputs.flex.has_exact_maxima = exact_maxima;
  return inputs.forward();
}

/// `wanted` has a bit for each captured tensor that needs a gradient. The last result holds those,
/// packed, one after another and in float32.
Gradients backward(const Tensor& grad_out, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Tensor& out, const Tensor& maxima, const Tensor& sums,
                   const OptionalTensor& grad_sums, StringHandle score, StringHandle mask,
                   const std::vector<Tensor>& captured, const std::vector<int64_t>& integers,
                   const std::vector<double>& reals, const OptionalTensor& counts,
                   const OptionalTensor& indices, const OptionalTensor& full_counts,
                   const OptionalTensor& full_indices, int64_t wanted, bool deterministic) {
  FlexInputs inputs(q, k, v,
                    {take_string(score), take_string(mask), captured, integers, reals, counts,
                     indices, full_counts, full_indices},
                    kLargestHeadBackward);
  jit::AttentionGradients gradients = inputs.gradients({grad_out, out, maxima, sums, grad_sums});
  gradients.deterministic = deterministic;

  TensorArgument all{.dtype = DType::Float32, .rank = 1, .strides = {1}};
  for (size_t i = 0; wanted != 0 && i < inputs.flex.captures.tensors.size(); ++i) {
    auto& gradient = gradients.d_captured.emplace_back();
    if ((wanted >> i & 1) == 0) continue;
    const auto sizes = inputs.flex.captures.tensors[i].used_sizes();
    const int64_t elements = std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
    require(elements <= jit::kMaxSize, kFlexName, ": a captured tensor that needs a gradient has ",
            elements, " elements; the limit is ", jit::kMaxSize, ". Split the call.");
    gradient = {.dtype = DType::Float32, .rank = 1, .sizes = {elements}, .strides = {1}};
    all.sizes[0] += elements;
  }
  const Place& place = inputs.q.place;
  Gradients results{allocate(gradients.dq, place), allocate(gradients.dk, place),
                    allocate(gradients.dv, place), allocate(all, place)};
  if (wanted != 0) torch::stable::zero_(std::get<3>(results));
  auto* next = static_cast<float*>(all.data);
  for (auto& gradient : gradients.d_captured) {
    if (gradient) gradient->data = std::exchange(next, next + gradient->sizes[0]);
  }
  inputs.backward(gradients);
  return results;
}

constexpr std::string_view kFunctionsSchema =
    "str score, str mask, Tensor[] captured, SymInt[] integers, float[] reals, Tensor? counts, "
    "Tensor? indices, Tensor? full_counts, Tensor? full_indices";

const Operator kFlexForward(cat("_flex_attention_forward(Tensor q, Tensor k, Tensor v, ",
                                kFunctionsSchema,
                                ", bool exact_maxima) -> (Tensor out, Tensor maxima, Tensor sums)"),
                            TORCH_BOX(&forward));
const Operator kFlexBackward(
    cat("_flex_attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, "
        "Tensor maxima, Tensor sums, Tensor? grad_sums, ",
        kFunctionsSchema,
        ", int wanted, bool deterministic) -> (Tensor dq, Tensor dk, Tensor dv, Tensor dcaptured)"),
    TORCH_BOX(&backward));

}  // namespace
}  // namespace tlt::ops
