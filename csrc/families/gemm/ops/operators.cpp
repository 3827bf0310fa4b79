// torch.ops.tilelang.gemm, its inner operator, scaled_gemm and grouped_gemm.
#include <algorithm>

#include "families/gemm/calls.h"
#include "families/gemm/grouped.h"
#include "families/gemm/weight_tiles.h"
#include "kernels/activations.h"
#include "kernels/float8.h"
#include "ops/destination.h"
#include "ops/operator.h"

namespace tlt::ops {
namespace {

using jit::size_from_end;
using torch::headeronly::ScalarType;
using Name = jit::GemmOperands::Name;
using enum jit::GemmOperands::Name;

constexpr DTypes kFormats{DType::Float8, DType::Float8Z};

/// The contiguous (..., M, N) that a and b give. Throws a UserError if they give none.
TensorArgument product_layout(const Input& a, const Input& b) {
  b.require_same_kind_as(a);
  for (const Input* input : {&a, &b}) {
    input->require_shape(input->rank >= 2, ". Give it at least 2 dimensions; unsqueeze a vector.");
  }
  a.require_shape(size_from_end(a, 1) == size_from_end(b, 2), " and b has shape ", b.shape(),
                  ". Give b as many rows as a has columns; pass a Linear's weight as weight.T.");

  TensorArgument out{.dtype = a.dtype, .rank = std::max(a.rank, b.rank)};
  out.sizes[out.rank - 1] = size_from_end(b, 1);
  out.sizes[out.rank - 2] = size_from_end(a, 2);
  for (int place = 3; place <= out.rank; ++place) {
    const int64_t in_a = size_from_end(a, place);
    const int64_t in_b = size_from_end(b, place);
    a.require_shape(in_a == in_b || in_a == 1 || in_b == 1, " and b has shape ", b.shape(),
                    ". Give them batch dimensions that are equal or 1.");
    out.sizes[out.rank - place] = in_a == 1 ? in_b : in_a;
  }
  set_contiguous_strides(out);
  return out;
}

/// Whether scales vary along K, or by blocks of columns. Otherwise they broadcast to the product.
bool are_block_scales(const Tensor& scale_a, const Tensor& scale_b, int64_t n) {
  const auto from_end = [](const Tensor& scale, int place) {
    return scale.dim() < 2 ? 1 : scale.size(scale.dim() - place);
  };
  const int64_t columns = from_end(scale_b, 1);
  return from_end(scale_a, 1) != 1 || from_end(scale_b, 2) != 1 || (columns != 1 && columns != n);
}

/// An operand's scales with `rows` and one of `columns` as their last two sizes.
/// Sizes of 1 are expanded, and the others broadcast to the operand's.
TensorArgument block_scales_of(const Input& operand, const Input& scales, int64_t rows,
                               std::array<int64_t, 2> columns) {
  TensorArgument expanded = scales;
  if (scales.rank == 0 || (scales.rank == 1 && scales.sizes[0] == 1))
    expanded = {.data = scales.data, .dtype = scales.dtype, .rank = 2, .sizes = {1, 1}};
  const int last = expanded.rank - 1;
  bool fits = last > 0 && expanded.rank <= operand.rank;
  for (int place = 1; fits && place <= expanded.rank; ++place) {
    int64_t& size = expanded.sizes[expanded.rank - place];
    const int64_t wanted = place > 2    ? size_from_end(operand, place)
                           : place == 2 ? rows
                                        : columns[size == columns[1] ? 1 : 0];
    if (size == 1) expanded.strides[expanded.rank - place] = 0;
    fits = size == 1 || size == wanted;
    size = wanted;
  }
  scales.require_shape(fits, " and ", operand.name, " has shape ", operand.shape(),
                       ". For blocks of 128, give it the last sizes (", rows, ", ", columns[0], ")",
                       columns[0] != columns[1] ? cat(" or (", rows, ", ", columns[1], ")") : "",
                       ", after the others of ", operand.name, ".");
  return expanded;
}

std::array<TensorArgument, 2> block_scales(const Input& a, const Input& b, const Tensor& scale_a,
                                           const Tensor& scale_b) {
  using kernels::float8::kBlock;
  const int64_t blocks = ceil_div(size_from_end(a, 1), kBlock);
  const int64_t n = size_from_end(b, 1);
  return {block_scales_of(a, a.sibling("scale_a", scale_a, {DType::Float32}), size_from_end(a, 2),
                          {blocks, blocks}),
          block_scales_of(b, a.sibling("scale_b", scale_b, {DType::Float32}), blocks,
                          {ceil_div(n, kBlock), n})};
}

/// Collects a product's tensors. Each method throws a UserError that names the argument at fault.
class GemmInputs {
 public:
  GemmInputs(const char* operator_name, const Tensor& left, const Tensor& right, DTypes dtypes) {
    operands_[kA] = &inputs_[kA].emplace(operator_name, "a", left, dtypes);
    layout_ = product_layout(a(), keep(kB, "b", right, dtypes));
  }

  [[nodiscard]] const Input& a() const { return *inputs_[kA]; }

  /// A tensor that broadcasts to the result, if there is one. Its dtype is a's or one of `dtypes`.
  void add(Name name, const char* label, const OptionalTensor& tensor, DTypes dtypes = {}) {
    if (!tensor) return;
    const Input& input = keep(name, label, *tensor, dtypes);
    bool broadcasts = input.rank <= layout_.rank;
    for (int place = 1; place <= input.rank; ++place) {
      const int64_t size = size_from_end(input, place);
      broadcasts &= size == 1 || size == size_from_end(layout_, place);
    }
    input.require_shape(broadcasts, " and the product has shape ", Shape{layout_.used_sizes()},
                        ". Give ", label, " a shape that broadcasts to the product's, such as (",
                        size_from_end(layout_, 1), ",).");
  }

  void add_block_scales(const Tensor& scale_a, const Tensor& scale_b) {
    block_scales_ = block_scales(a(), *inputs_[kB], scale_a, scale_b);
    operands_[kBlockScaleA] = &block_scales_.front();
    operands_[kBlockScaleB] = &block_scales_.back();
  }

  void add_epilogue(const OptionalTensor& bias, const OptionalTensor& residual,
                    const OptionalTensor& up, const OptionalTensor& up_bias) {
    require(up || !up_bias, "gemm: up_bias is given without up. Pass both, or neither.");
    if (up) {
      const Input& input = keep(kUp, "up", *up, {});
      const Input& b = *inputs_[kB];
      input.require_shape(std::ranges::equal(input.used_sizes(), b.used_sizes()),
                          " and b has shape ", b.shape(), ". Give them one shape.");
    }
    add(kBias, "bias", bias);
    add(kUpBias, "up_bias", up_bias);
    add(kResidual, "residual", residual);
  }

  /// A new tensor of the result's shape. Without `present` it is empty.
  Tensor add_result(Name name, DType dtype, bool present = true) {
    TensorArgument& result = results_.at(result_count_++);
    result = present ? layout_ : TensorArgument{.rank = 1, .strides = {1}};
    result.dtype = dtype;
    if (present) operands_[name] = &result;
    return allocate(result, a().place);
  }

  void launch(const jit::Function* activation, bool fast_sums = false) {
    if (layout_.is_empty()) return;
    DeviceExecutor executor(a().place);
    jit::launch_gemm({operands_, activation, fast_sums}, executor);
  }

 private:
  const Input& keep(Name name, const char* label, const Tensor& tensor, DTypes dtypes) {
    const bool like_a = dtypes.size() == 0;
    const Input& input =
        inputs_[name].emplace(a().operator_name, label, tensor, like_a ? kFloats : dtypes);
    like_a ? input.require_same_kind_as(a()) : input.require_same_place_as(a());
    operands_[name] = &input;
    return input;
  }

  std::array<std::optional<Input>, kCount> inputs_;
  TensorArgument layout_;
  std::array<TensorArgument, 2> block_scales_;
  std::array<TensorArgument, 3> results_;
  size_t result_count_ = 0;
  std::array<const TensorArgument*, kCount> operands_{};
};

const jit::Function* activation_named(std::optional<StringHandle> handle) {
  if (!handle) return nullptr;
  const std::string name = take_string(*handle);
  using kernels::activations::kFunctions;
  const auto* const found = std::ranges::find(kFunctions, name, &jit::Function::name);
  require(found != kFunctions.end(), "gemm: activation is '", name, "'. Pass one of ",
          join(kFunctions, ", ", [](const auto* each) { return each->name; }), ", or None.");
  return *found;
}

Tensor gemm(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
            std::optional<StringHandle> name, const OptionalTensor& residual,
            const OptionalTensor& up, const OptionalTensor& up_bias) {
  const jit::Function* activation = activation_named(name);
  GemmInputs inputs("gemm", a, b, kFloats);
  inputs.add_epilogue(bias, residual, up, up_bias);
  Tensor out = inputs.add_result(kOut, inputs.a().dtype);
  inputs.launch(activation);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> gemm_forward(
    const Tensor& a, const Tensor& b, const OptionalTensor& bias, std::optional<StringHandle> name,
    const OptionalTensor& residual, const OptionalTensor& up, const OptionalTensor& up_bias) {
  const jit::Function* activation = activation_named(name);
  GemmInputs inputs("gemm", a, b, kFloats);
  inputs.add_epilogue(bias, residual, up, up_bias);
  const DType dtype = inputs.a().dtype;
  std::tuple results{inputs.add_result(kOut, dtype), inputs.add_result(kProduct, dtype),
                     inputs.add_result(kUpProduct, dtype, up.has_value())};
  inputs.launch(activation);
  return results;
}

DType result_dtype(ScalarType type) {
  if (type == ScalarType::Float8_e4m3fn) return DType::Float8;
  if (type == ScalarType::Float8_e4m3fnuz) return DType::Float8Z;
  if (type == ScalarType::Half) return DType::Float16;
  if (type == ScalarType::BFloat16) return DType::BFloat16;
  require(type == ScalarType::Float, "scaled_gemm: out_dtype is ", toString(type),
          ". Pass float32, bfloat16, float16 or the dtype of a.");
  return DType::Float32;
}

/// The contiguous result that a, b and offs give. Throws a UserError if they give none.
TensorArgument grouped_layout(const Input& a, const Input& b, const Input& offs) {
  b.require_same_kind_as(a);
  a.require_shape(std::min(a.rank, b.rank) == 2 && std::max(a.rank, b.rank) <= 3,
                  " and b has shape ", b.shape(),
                  ". With offs, give one of them 2 dimensions, and the other 2 or 3.");
  offs.require_shape(offs.rank == 1, ". Give it one dimension, with each group's end.");
  offs.require_shape(offs.sizes[0] <= jit::kMostGroups, ". Give at most ", jit::kMostGroups,
                     " groups.");
  for (const Input* input : {&a, &b}) {
    input->require_shape(input->rank == 2 || input->sizes[0] == offs.sizes[0],
                         " and offs has shape ", offs.shape(),
                         ". Give one end for each of its matrices.");
  }
  const TensorArgument product = product_layout(a, b);
  const int64_t rows = size_from_end(product, 2);
  const int64_t columns = size_from_end(product, 1);
  TensorArgument out{.dtype = a.dtype, .rank = 2, .sizes = {rows, columns}};
  if (a.rank == b.rank)
    out = {.dtype = a.dtype, .rank = 3, .sizes = {offs.sizes[0], rows, columns}};
  set_contiguous_strides(out);
  return out;
}

Tensor scaled_runs(const Input& a, const Input& b, const Tensor& scale_a, const Tensor& scale_b,
                   const OptionalTensor& added, DType dtype, const Input& offs) {
  a.require_shape(a.rank == 2 && b.rank == 3, " and b has shape ", b.shape(),
                  ". With offs, give them the shapes (T, K) and (G, K, N).");
  TensorArgument layout = grouped_layout(a, b, offs);
  layout.dtype = dtype;
  const int64_t groups = b.sizes[0];
  const int64_t n = b.sizes[2];
  const auto [of_a, of_b] = block_scales(a, b, scale_a, scale_b);
  jit::Matrices matrices;
  matrices[kA] = jit::as_batch(a);
  matrices[kB] = b;
  matrices[kBlockScaleA] = jit::as_batch(of_a);
  matrices[kBlockScaleB] = jit::as_batch(of_b);
  matrices[kBlockScaleB].sizes[0] = groups;
  if (added) {
    const Input bias = a.sibling("bias", *added, kFloats);
    bias.require_shape(bias.rank == 2 && bias.sizes[0] == groups && bias.sizes[1] == n,
                       ". With offs, give it the shape (", groups, ", ", n, ").");
    matrices[kBias] = {.data = bias.data,
                       .dtype = bias.dtype,
                       .rank = 3,
                       .sizes = {groups, a.sizes[0], n},
                       .strides = {bias.strides[0], 0, bias.strides[1]}};
  }
  Tensor out = allocate(layout, a.place);
  if (layout.is_empty()) return out;
  matrices[kOut] = jit::as_batch(layout);
  DeviceExecutor executor(a.place);
  jit::launch_scaled_runs(matrices, offs, executor);
  return out;
}

Tensor scaled_gemm(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
                   const OptionalTensor& bias, std::optional<ScalarType> out_dtype,
                   bool use_fast_accum, const OptionalTensor& offs) {
  GemmInputs inputs("scaled_gemm", a, b, kFormats);
  const Input& left = inputs.a();
  const DType dtype = out_dtype ? result_dtype(*out_dtype) : left.dtype;
  if (offs) {
    return scaled_runs(left, left.sibling("b", b, kFormats), scale_a, scale_b, bias, dtype,
                       left.sibling("offs", *offs, {DType::Int32}));
  }
  // A vector would broadcast along the wrong dimension whenever M equals N.
  require(scale_a.dim() != 1 || scale_a.size(0) == 1, "scaled_gemm: scale_a has shape ",
          Shape{scale_a.sizes()}, ". Give it one element, or one for each row of a: (M, 1).");
  if (are_block_scales(scale_a, scale_b, b.size(b.dim() - 1))) {
    inputs.add_block_scales(scale_a, scale_b);
  } else {
    inputs.add(kScaleA, "scale_a", scale_a, {DType::Float32});
    inputs.add(kScaleB, "scale_b", scale_b, {DType::Float32});
  }
  inputs.add(kBias, "bias", bias, kFloats);
  Tensor out = inputs.add_result(kOut, dtype);
  inputs.launch(nullptr, use_fast_accum);
  return out;
}

Tensor grouped_gemm(const Tensor& left, const Tensor& right, const OptionalTensor& ends) {
  const Input a("grouped_gemm", "a", left);
  const Input b = a.sibling("b", right, kFloats);
  if (!ends) {
    a.require_shape(a.rank == 3 && b.rank == 3 && a.sizes[0] == b.sizes[0], " and b has shape ",
                    b.shape(),
                    ". Pass offs, or give both 3 dimensions and one number of matrices.");
    GemmInputs inputs("grouped_gemm", left, right, kFloats);
    Tensor out = inputs.add_result(kOut, a.dtype);
    inputs.launch(nullptr);
    return out;
  }
  const Input offs = a.sibling("offs", *ends, {DType::Int32});
  TensorArgument layout = grouped_layout(a, b, offs);
  Tensor out = allocate(layout, a.place);
  if (!layout.is_empty()) {
    DeviceExecutor executor(a.place);
    jit::launch_grouped_gemm(a, b, offs, layout, executor);
  }
  return out;
}

const Operator kGemm(
    "gemm(Tensor a, Tensor b, Tensor? bias=None, str? activation=None, Tensor? residual=None, "
    "Tensor? up=None, Tensor? up_bias=None) -> Tensor",
    TORCH_BOX(&gemm));
const Operator kForward(
    "gemm_forward(Tensor a, Tensor b, Tensor? bias=None, str? activation=None, "
    "Tensor? residual=None, Tensor? up=None, Tensor? up_bias=None) "
    "-> (Tensor out, Tensor product, Tensor up_product)",
    TORCH_BOX(&gemm_forward));
const Operator kScaled(
    "scaled_gemm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
    "ScalarType? out_dtype=None, bool use_fast_accum=False, Tensor? offs=None) -> Tensor",
    TORCH_BOX(&scaled_gemm));
const Operator kGrouped("grouped_gemm(Tensor a, Tensor b, Tensor? offs=None) -> Tensor",
                        TORCH_BOX(&grouped_gemm));

}  // namespace
}  // namespace tlt::ops
