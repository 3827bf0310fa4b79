#include "families/gemm/calls.h"

#include <algorithm>
#include <utility>

#include "families/gemm/tuning.h"
#include "jit/configurations.h"
#include "jit/tensor_class.h"
#include "kernels/epilogue.h"
#include "kernels/gemm.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

int64_t stride_from_end(const TensorArgument& tensor, int place) {
  return place <= tensor.rank ? tensor.strides[tensor.rank - place] : 0;
}

/// Zero where the tensor repeats to fill `size`.
int64_t broadcast_stride(const TensorArgument& tensor, int place, int64_t size) {
  return size_from_end(tensor, place) == size ? stride_from_end(tensor, place) : 0;
}

void transpose(Operand& matrices) {
  TensorClass& tensor_class = matrices.known;
  std::swap(matrices.sizes[1], matrices.sizes[2]);
  std::swap(matrices.strides[1], matrices.strides[2]);
  if (tensor_class.unit_dimension > 0)
    tensor_class.unit_dimension = static_cast<int8_t>(3 - tensor_class.unit_dimension);
}

/// How an operand of the epilogue varies over the result.
int form_of(const TensorArgument& matrices, bool transposed) {
  using namespace kernels::epilogue;
  if (matrices.rank == 0) return kAbsent;
  if (matrices.strides[transposed ? 1 : 2] == 0) return kByRow;
  return matrices.strides[transposed ? 2 : 1] == 0 ? kByColumn : kByElement;
}

void check_float8(DType dtype, const Target& target) {
  if (!is_float8(dtype) || target.platform == Platform::Cpu || target.float8() == dtype) return;
  require(target.float8().has_value(), "scaled_gemm: a has dtype ", dtype, ", but ", target.name,
          " multiplies no 8-bit floats. Convert a and b to bfloat16, and call gemm.");
  fail("scaled_gemm: a has dtype ", dtype, ", but ", target.name, " multiplies ", *target.float8(),
       ". Quantise a and b to that format.");
}

}  // namespace

bool GemmCalls::Dimension::absorb(const Dimension& outer) {
  if (size == 1) {
    *this = outer;
    return true;
  }
  if (size * outer.size > kMaxSize) return false;
  for (int operand = 0; operand < kCount; ++operand) {
    if (outer.strides[operand] != size * strides[operand]) return false;
  }
  size *= outer.size;
  return true;
}

GemmCalls::GemmCalls(const GemmOperands& given)
    : activation_(given.activation), fast_sums_(given.fast_sums) {
  const TensorArgument& out = *given.tensors[kOut];
  for (int operand = 0; operand < kCount; ++operand) {
    if (given.tensors[operand] == nullptr) continue;
    operands_[operand] = *given.tensors[operand];
    count_ = operand + 1;
  }
  const auto dimension_at = [&](int place) {
    Dimension dimension{.size = size_from_end(out, place)};
    for (int operand = 0; operand < count_; ++operand) {
      dimension.strides[operand] = broadcast_stride(operands_[operand], place, dimension.size);
    }
    return dimension;
  };

  Dimension rows = dimension_at(2);
  rows.strides[kB] = rows.strides[kUp] = 0;  // Every row meets the same b.
  size_t outer_count = 0;
  for (int place = 3; place <= out.rank; ++place) {
    const Dimension next = dimension_at(place);
    if (next.size == 1) continue;
    const bool merged = outer_count == 0
                            ? next.strides[kB] == 0 && next.strides[kUp] == 0 && rows.absorb(next)
                            : outer_[outer_count - 1].absorb(next);
    if (!merged) outer_[outer_count++] = next;
  }
  const Dimension batch =
      std::exchange(*std::ranges::max_element(outer_, {}, &Dimension::size), {});

  const int64_t n = size_from_end(out, 1);
  const int64_t k = size_from_end(operands_[kA], 1);
  for (int operand = 0; operand < count_; ++operand) {
    if (given.tensors[operand] == nullptr) continue;
    TensorArgument& tensor = operands_[operand];
    const bool is_right = operand == kB || operand == kUp;
    const int64_t columns = operand == kA ? k : n;
    tensor.strides = {batch.strides[operand],
                      is_right ? stride_from_end(tensor, 2) : rows.strides[operand],
                      broadcast_stride(tensor, 1, columns)};
    tensor.sizes = {batch.size, is_right ? k : rows.size, columns};
    tensor.rank = 3;
  }
}

void GemmCalls::launch(Executor& executor) const {
  check_float8(operands_[kA].dtype, *executor.device().target);
  int64_t count = 1;
  for (const Dimension& dimension : outer_) count *= dimension.size;
  for (int64_t index = 0; index < count; ++index) launch_one(index, executor);
}

void GemmCalls::launch_one(int64_t index, Executor& executor) const {
  const Device& device = executor.device();
  std::array<Operand, kCount> operands;
  std::copy_n(operands_.begin(), count_, operands.begin());
  for (size_t i = 0; index > 0; index /= outer_[i++].size) {
    for (int operand = 0; operand < count_; ++operand) {
      TensorArgument& tensor = operands[operand];
      if (tensor.data == nullptr) continue;
      const int64_t offset = index % outer_[i].size * outer_[i].strides[operand];
      tensor.data = static_cast<std::byte*>(tensor.data) + offset * size_in_bytes(tensor.dtype);
    }
  }

  for (int name = 0; name < count_; ++name) {
    const bool is_result = name == kOut || name == kProduct || name == kUpProduct;
    Operand& operand = operands[name];
    if (operand.is_given()) operand = (is_result ? classified_row_major : classified)(operand);
  }
  const DType dtype = operands[kA].dtype;
  const bool is_gated = operands[kUp].is_given();
  const bool promotes =
      is_float8(dtype) && !fast_sums_ && device.target->platform == Platform::Cuda;
  const auto describe = [&] {
    const auto is_aligned = [&](auto name) { return is_vectorizable(operands[name].known); };
    return Problem{.program = &tunable_gemm(),
                   .dtype = dtype,
                   .batch = operands[kOut].sizes[0],
                   .m = operands[kOut].sizes[1],
                   .n = operands[kOut].sizes[2],
                   .k = operands[kA].sizes[2],
                   .aligned = is_aligned(kA) && is_aligned(kB) && (!is_gated || is_aligned(kUp)),
                   .variant = operands[kB].known.unit_dimension == 1,
                   .elaborate = is_gated || promotes};
  };
  const bool transposed = !is_gated && prefers_transpose(describe(), *device.target);
  if (transposed) {
    std::swap(operands[kA], operands[kB]);
    for (int name = 0; name < count_; ++name) transpose(operands[name]);
  }

  kernels::gemm::Gemm call{.a = operands[kA],
                           .b = operands[kB],
                           .out = operands[kOut],
                           .product = operands[kProduct],
                           .up = operands[kUp],
                           .up_product = operands[kUpProduct],
                           .promotes = promotes};
  const auto add = [&](GemmOperands::Name name, Operand& operand, int64_t& form) {
    operand = operands[name];
    form = form_of(operands_[name], transposed);
    // A thread loads only a few of these, one at a time.
    if (form == kernels::epilogue::kByRow) operand.known = {};
  };
  add(kBias, call.bias, call.bias_form);
  add(kUpBias, call.up_bias, call.up_bias_form);
  add(kResidual, call.residual, call.residual_form);
  add(kScaleA, call.scale_a, call.scale_a_form);
  add(kScaleB, call.scale_b, call.scale_b_form);
  if (activation_ != nullptr) call.activation = {{activation_}};
  if (is_gated) call.gate = {{&kernels::epilogue::kMultiply}};

  const Configuration configuration = choose_configuration(describe(), device);
  call.configure(configuration);
  call.splits = configuration.splits;
  call.is_split = configuration.splits > 1;
  call.launch(executor);
}

}  // namespace tlt::jit
