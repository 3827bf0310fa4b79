#include "jit/gemm_calls.h"

#include <algorithm>
#include <utility>

#include "jit/configurations.h"
#include "jit/tensor_class.h"
#include "support/embedded.h"
#include "support/error.h"
#include "tuning/space.h"

namespace tlt::jit {
namespace {

int64_t stride_from_end(const TensorArgument& tensor, int place) {
  return place <= tensor.rank ? tensor.strides[tensor.rank - place] : 0;
}

/// Zero where the tensor repeats to fill `size`.
int64_t broadcast_stride(const TensorArgument& tensor, int place, int64_t size) {
  return size_from_end(tensor, place) == size ? stride_from_end(tensor, place) : 0;
}

void transpose(TensorArgument& matrices, TensorClass& tensor_class) {
  std::swap(matrices.sizes[1], matrices.sizes[2]);
  std::swap(matrices.strides[1], matrices.strides[2]);
  if (tensor_class.unit_dimension > 0)
    tensor_class.unit_dimension = static_cast<int8_t>(3 - tensor_class.unit_dimension);
}

/// How an operand of the epilogue varies over the result, as in kernels/epilogue.py.
enum Form : uint8_t { kAbsent, kByRow, kByColumn, kByElement };

Form form_of(const TensorArgument& matrices, bool transposed) {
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
  static const Program program{"gemm", embedded_program("gemm.tile")};
  std::array<TensorArgument, kCount> operands = operands_;
  for (size_t i = 0; index > 0; index /= outer_[i++].size) {
    for (int operand = 0; operand < count_; ++operand) {
      TensorArgument& tensor = operands[operand];
      if (tensor.data == nullptr) continue;
      const int64_t offset = index % outer_[i].size * outer_[i].strides[operand];
      tensor.data = static_cast<std::byte*>(tensor.data) + offset * size_in_bytes(tensor.dtype);
    }
  }

  std::array<TensorClass, kCount> classes{};
  for (int operand = 0; operand < count_; ++operand) {
    const bool is_result = operand == kOut || operand == kProduct || operand == kUpProduct;
    if (operands[operand].rank > 0)
      classes[operand] = (is_result ? classify_row_major : classify)(operands[operand]);
  }
  const DType dtype = operands[kA].dtype;
  const bool is_gated = operands[kUp].rank > 0;
  const bool promotes =
      is_float8(dtype) && !fast_sums_ && device.target->platform == Platform::Cuda;
  const auto describe = [&] {
    return Problem{.dtype = dtype,
                   .batch = operands[kOut].sizes[0],
                   .m = operands[kOut].sizes[1],
                   .n = operands[kOut].sizes[2],
                   .k = operands[kA].sizes[2],
                   .aligned = is_vectorizable(classes[kA]) && is_vectorizable(classes[kB]) &&
                              (!is_gated || is_vectorizable(classes[kUp])),
                   .b_transposed = classes[kB].unit_dimension == 1,
                   .elaborate = is_gated || promotes};
  };
  const bool transposed = !is_gated && prefers_transpose(describe(), *device.target);
  if (transposed) {
    std::swap(operands[kA], operands[kB]);
    std::swap(classes[kA], classes[kB]);
    for (int operand = 0; operand < count_; ++operand)
      transpose(operands[operand], classes[operand]);
  }

  Call call(program);
  const Problem problem = describe();
  const Configuration configuration = choose_configuration(problem, device);
  call.bind(configuration);
  call.bind("is_split", configuration.splits > 1);
  call.bind("promotes", promotes);
  call.bind("is_gated", is_gated);
  call.bind("saves_products", operands[kProduct].rank > 0);
  call.bind("activation", static_cast<int64_t>(activation_));
  call.bind("dtype", dtype);
  call.bind("bias_dtype", operands[operands[kBias].rank > 0 ? kBias : kOut].dtype);
  call.bind("out_dtype", operands[kOut].dtype);
  for (const auto& [name, operand] : {std::pair{"bias_form", kBias},
                                      {"up_bias_form", kUpBias},
                                      {"residual_form", kResidual},
                                      {"scale_a_form", kScaleA},
                                      {"scale_b_form", kScaleB}}) {
    const Form form = form_of(operands_[operand], transposed);
    call.bind(name, form);
    if (form == kByRow) classes[operand] = {};  // A thread loads only a few, one at a time.
  }

  for (int operand = 0; operand <= kOut; ++operand)
    call.add_tensor(operands[operand], classes[operand]);
  for (const bool needed : {true, is_gated}) {
    TensorArgument partials;
    TensorClass partials_class;
    if (needed && configuration.splits > 1) {
      partials = executor.workspace(DType::Float32,
                                    {problem.batch, configuration.splits, problem.m, problem.n},
                                    Rows::Aligned);
      partials_class = classify_row_major(partials);
    }
    call.add_tensor(partials, partials_class);
  }
  for (int operand = kOut + 1; operand < count_; ++operand)
    call.add_tensor(operands[operand], classes[operand]);
  executor.launch(call);
}

}  // namespace tlt::jit
