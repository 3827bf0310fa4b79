// torch.ops.tilelang.quantize_float8 and gemm_4bit.
#include <functional>

#include "families/gemm/four_bits.h"
#include "families/gemm/runs.h"
#include "families/gemm/weight_tiles.h"
#include "kernels/block_gemm.h"
#include "kernels/float8.h"
#include "kernels/gemm_4bit.h"
#include "kernels/reorder.h"
#include "ops/destination.h"
#include "ops/operator.h"

namespace tlt::ops {
namespace {

using torch::headeronly::ScalarType;

/// Takes some of a tensor's rows as a matrix, and the number of the first.
using MatrixUser = std::function<void(const TensorArgument&, int64_t)>;

void* advanced(const TensorArgument& tensor, int64_t elements) {
  if (tensor.data == nullptr) return nullptr;
  return static_cast<std::byte*>(tensor.data) + elements * size_in_bytes(tensor.dtype);
}

/// Goes through the rows of (..., K) in as few matrices as their strides allow.
void for_each_matrix(const TensorArgument& x, const MatrixUser& use) {
  const int last = x.rank - 1;
  TensorArgument matrix{
      .dtype = x.dtype, .rank = 2, .sizes = {1, x.sizes[last]}, .strides = {0, x.strides[last]}};
  int outer = last;  // The dimensions before this one take a call for each index.
  for (; outer > 0; --outer) {
    const int64_t size = x.sizes[outer - 1];
    const int64_t stride = x.strides[outer - 1];
    if (matrix.sizes[0] == 1) matrix.strides[0] = stride;
    if (size > 1 &&
        (stride != matrix.sizes[0] * matrix.strides[0] || size * matrix.sizes[0] > jit::kMaxSize))
      break;
    matrix.sizes[0] *= size;
  }
  int64_t calls = 1;
  for (int i = 0; i < outer; ++i) calls *= x.sizes[i];
  for (int64_t index = 0; index < calls; ++index) {
    int64_t offset = 0;
    int64_t rest = index;
    for (int i = outer - 1; i >= 0; rest /= x.sizes[i--])
      offset += rest % x.sizes[i] * x.strides[i];
    matrix.data = advanced(x, offset);
    use(matrix, index * matrix.sizes[0]);
  }
}

/// A contiguous tensor with a row of `width` for each of x's.
TensorArgument layout_like(const TensorArgument& x, int64_t width, DType dtype) {
  TensorArgument layout{.dtype = dtype, .rank = x.rank, .sizes = x.sizes};
  layout.sizes[x.rank - 1] = width;
  set_contiguous_strides(layout);
  return layout;
}

TensorArgument rows_of(const TensorArgument& contiguous, int64_t first, int64_t count) {
  const int64_t width = contiguous.sizes[contiguous.rank - 1];
  return {.data = advanced(contiguous, first * width),
          .dtype = contiguous.dtype,
          .rank = 2,
          .sizes = {count, width},
          .strides = {width, 1}};
}

std::tuple<Tensor, Tensor> quantize_float8(const Tensor& tensor, std::optional<ScalarType> type) {
  const Input x("quantize_float8", "x", tensor);
  x.require_shape(x.rank >= 1, ". Give it at least one dimension.");
  const ScalarType format = type.value_or(ScalarType::Float8_e4m3fn);
  require(format == ScalarType::Float8_e4m3fn || format == ScalarType::Float8_e4m3fnuz,
          "quantize_float8: dtype is ", toString(format),
          ". Pass float8_e4m3fn or float8_e4m3fnuz.");
  const int64_t k = x.sizes[x.rank - 1];
  TensorArgument out =
      layout_like(x, k, format == ScalarType::Float8_e4m3fn ? DType::Float8 : DType::Float8Z);
  TensorArgument scales = layout_like(x, ceil_div(k, kernels::float8::kBlock), DType::Float32);
  // The scales of neighbouring rows lie together, in aligned runs, as TMA wants them.
  int64_t stride = 1;
  for (int i = x.rank - 2; i >= 0; stride *= std::max<int64_t>(x.sizes[i--], 1))
    scales.strides[i] = stride;
  scales.strides[x.rank - 1] = stride = round_up(stride, kernels::block_gemm::kAligned);
  std::tuple results{allocate(out, x.place), allocate(scales, x.place)};
  if (x.is_empty()) return results;
  DeviceExecutor executor(x.place);
  for_each_matrix(x, [&](const TensorArgument& matrix, int64_t first) {
    const int64_t rows = matrix.sizes[0];
    const TensorArgument own_scales{.data = advanced(scales, first),
                                    .dtype = DType::Float32,
                                    .rank = 2,
                                    .sizes = {rows, scales.sizes[x.rank - 1]},
                                    .strides = {1, stride}};
    kernels::float8::Quantize{.x = jit::classified(matrix),
                              .out = jit::classified_row_major(rows_of(out, first, rows)),
                              .scales = own_scales}
        .launch(executor);
  });
  return results;
}

/// Checks a weight's tensors against x and one another. Throws a UserError that names the fault.
jit::FourBitOperands weights_for(const Input& x, const Tensor& packed, const Tensor& multipliers,
                                 const OptionalTensor& points, const OptionalTensor& ends) {
  using kernels::gemm_4bit::kInWord;
  using kernels::gemm_4bit::kRun;
  const int64_t k = x.sizes[x.rank - 1];
  const Input codes = x.sibling("codes", packed, {DType::Int32});
  const int rank = ends ? 3 : 2;
  codes.require_shape(codes.rank == rank,
                      ". Give it 2 dimensions, or 3 and offs for a matrix of each expert.");
  codes.require_shape(codes.sizes[rank - 1] == round_up(k, kRun) / kInWord, " and x has shape ",
                      x.shape(), ". Give x as many columns as the weight that was repacked.");
  const Input scales = x.sibling("scales", multipliers,
                                 {DType::Float16, DType::BFloat16, DType::Float32, DType::UInt8});
  scales.require_shape(scales.rank == rank && scales.sizes[rank - 1] == codes.sizes[rank - 2] &&
                           (!ends || scales.sizes[0] == codes.sizes[0]) &&
                           jit::group_size_of(k, scales.sizes[rank - 2]) > 0,
                       ", codes ", codes.shape(), " and x ", x.shape(),
                       ". Give it a row of N for each group along K, as repack_4bit does. A group "
                       "is a whole row, or a power of two from 32.");
  jit::FourBitOperands operands{.codes = jit::as_batch(codes), .scales = jit::as_batch(scales)};
  if (points) {
    require(scales.dtype != DType::UInt8,
            "gemm_4bit: zeros is given, but scales of uint8 are those of MXFP4, which has none.");
    const Input zeros = x.sibling("zeros", *points, {DType::Int16});
    zeros.require_shape(std::ranges::equal(zeros.used_sizes(), scales.used_sizes()),
                        " and scales has shape ", scales.shape(), ". Give them one shape.");
    operands.zeros = jit::as_batch(zeros);
  }
  if (ends) {
    const Input offs = x.sibling("offs", *ends, {DType::Int32});
    x.require_shape(x.rank == 2, ". With offs, give it 2 dimensions.");
    offs.require_shape(offs.rank == 1 && offs.sizes[0] == codes.sizes[0], " and codes has shape ",
                       codes.shape(), ". Give one end for each matrix.");
    offs.require_shape(offs.sizes[0] <= jit::kMostGroups, ". Give at most ", jit::kMostGroups,
                       " groups.");
    operands.offs = offs;
  }
  return operands;
}

/// A workspace with the matrix's columns in that order.
TensorArgument reordered(const TensorArgument& matrix, const TensorArgument& order,
                         jit::Executor& executor) {
  const jit::Operand target =
      executor.workspace(matrix.dtype, {matrix.sizes[0], matrix.sizes[1]}, jit::Rows::Aligned);
  kernels::reorder::Reorder{.source = matrix, .order = order, .target = target}.launch(executor);
  return target;
}

Tensor gemm_4bit(const Tensor& tensor, const Tensor& codes, const Tensor& scales,
                 const OptionalTensor& zeros, const OptionalTensor& columns,
                 const OptionalTensor& added, const OptionalTensor& offs) {
  const Input x("gemm_4bit", "x", tensor);
  x.require_shape(x.rank >= 1, ". Give it at least one dimension.");
  jit::FourBitOperands operands = weights_for(x, codes, scales, zeros, offs);
  const int64_t matrices = operands.codes.sizes[0];
  const int64_t n = operands.codes.sizes[1];
  std::optional<Input> order;
  if (columns) {
    order = x.sibling("order", *columns, {DType::Int32});
    order->require_shape(order->rank == 1 && order->sizes[0] == x.sizes[x.rank - 1],
                         " and x has shape ", x.shape(), ". Give one index for each column of x.");
  }
  if (added) {
    const Input bias = x.sibling("bias", *added, kFloats);
    const int last = offs ? 1 : 0;
    bias.require_shape(
        bias.rank == last + 1 && bias.sizes[last] == n && (!offs || bias.sizes[0] == matrices),
        ". Give it the shape (", offs ? cat(matrices, ", ", n) : cat(n, ","), ").");
    operands.bias = {.data = bias.data,
                     .dtype = bias.dtype,
                     .rank = 3,
                     .sizes = {matrices, 0, n},
                     .strides = {offs ? bias.strides[0] : 0, 0, bias.strides[last]}};
  }
  TensorArgument out = layout_like(x, n, x.dtype);
  Tensor result = allocate(out, x.place);
  if (out.is_empty()) return result;
  DeviceExecutor executor(x.place);
  for_each_matrix(x, [&](const TensorArgument& matrix, int64_t first) {
    const int64_t rows = matrix.sizes[0];
    operands.x = jit::as_batch(order ? reordered(matrix, *order, executor) : matrix);
    operands.out = jit::as_batch(rows_of(out, first, rows));
    if (added) operands.bias.sizes[1] = rows;
    jit::launch_gemm_4bit(operands, executor);
  });
  return result;
}

const Operator kQuantize(
    "quantize_float8(Tensor x, ScalarType? dtype=None) -> (Tensor out, Tensor scales)",
    TORCH_BOX(&quantize_float8));
const Operator kFourBits(
    "gemm_4bit(Tensor x, Tensor codes, Tensor scales, Tensor? zeros=None, Tensor? order=None, "
    "Tensor? bias=None, Tensor? offs=None) -> Tensor",
    TORCH_BOX(&gemm_4bit));

}  // namespace
}  // namespace tlt::ops
