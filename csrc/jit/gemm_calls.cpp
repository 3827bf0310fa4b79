#include "jit/gemm_calls.h"

#include <algorithm>
#include <utility>

#include "jit/configurations.h"
#include "jit/tensor_class.h"
#include "support/embedded.h"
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

}  // namespace

bool GemmCalls::Dimension::absorb(const Dimension& outer) {
  if (size == 1) {
    *this = outer;
    return true;
  }
  if (size * outer.size > kMaxSize) return false;
  for (int operand = 0; operand < kOperandCount; ++operand) {
    if (outer.strides[operand] != size * strides[operand]) return false;
  }
  size *= outer.size;
  return true;
}

GemmCalls::GemmCalls(const TensorArgument& a, const TensorArgument& b,
                     const std::optional<TensorArgument>& bias, const TensorArgument& out)
    : has_bias_(bias.has_value()),
      operands_{a, b, bias.value_or(TensorArgument{.dtype = out.dtype}), out} {
  const auto dimension_at = [&](int place) {
    Dimension dimension{.size = size_from_end(out, place)};
    for (int operand = 0; operand < kOperandCount; ++operand) {
      dimension.strides[operand] = broadcast_stride(operands_[operand], place, dimension.size);
    }
    return dimension;
  };

  Dimension rows = dimension_at(2);
  rows.strides[kB] = 0;  // Every row meets the same b.
  size_t outer_count = 0;
  for (int place = 3; place <= out.rank; ++place) {
    const Dimension next = dimension_at(place);
    if (next.size == 1) continue;
    const bool merged = outer_count == 0 ? next.strides[kB] == 0 && rows.absorb(next)
                                         : outer_[outer_count - 1].absorb(next);
    if (!merged) outer_[outer_count++] = next;
  }
  const Dimension batch =
      std::exchange(*std::ranges::max_element(outer_, {}, &Dimension::size), {});

  const int64_t n = size_from_end(out, 1);
  const int64_t k = size_from_end(a, 1);
  for (int operand = 0; operand < kOperandCount; ++operand) {
    TensorArgument& tensor = operands_[operand];
    const int64_t columns = operand == kA ? k : n;
    tensor.strides = {batch.strides[operand],
                      operand == kB ? stride_from_end(b, 2) : rows.strides[operand],
                      broadcast_stride(tensor, 1, columns)};
    tensor.sizes = {batch.size, operand == kB ? k : rows.size, columns};
    tensor.rank = 3;
  }
}

void GemmCalls::launch(Executor& executor) const {
  int64_t count = 1;
  for (const Dimension& dimension : outer_) count *= dimension.size;
  for (int64_t index = 0; index < count; ++index) launch_one(index, executor);
}

void GemmCalls::launch_one(int64_t index, Executor& executor) const {
  const Device& device = executor.device();
  static const Program program{"gemm", embedded_program("gemm.tile")};
  std::array<TensorArgument, kOperandCount> operands = operands_;
  for (size_t i = 0; index > 0; index /= outer_[i++].size) {
    for (int operand = 0; operand < kOperandCount; ++operand) {
      TensorArgument& tensor = operands[operand];
      if (tensor.data == nullptr) continue;
      const int64_t offset = index % outer_[i].size * outer_[i].strides[operand];
      tensor.data = static_cast<std::byte*>(tensor.data) + offset * size_in_bytes(tensor.dtype);
    }
  }

  auto& [a, b, bias, out] = operands;
  std::array classes{classify(a), classify(b), has_bias_ ? classify(bias) : TensorClass{},
                     classify_row_major(out)};
  const auto describe = [&] {
    return Problem{.dtype = operands[kOut].dtype,
                   .batch = operands[kOut].sizes[0],
                   .m = operands[kOut].sizes[1],
                   .n = operands[kOut].sizes[2],
                   .k = operands[kA].sizes[2],
                   .aligned = is_vectorizable(classes[kA]) && is_vectorizable(classes[kB]),
                   .b_transposed = classes[kB].unit_dimension == 1};
  };
  if (prefers_transpose(describe(), *device.target)) {
    std::swap(a, b);
    std::swap(classes[kA], classes[kB]);
    for (int operand = 0; operand < kOperandCount; ++operand)
      transpose(operands[operand], classes[operand]);
  }

  Call call(program);
  for (int operand = 0; operand < kOperandCount; ++operand)
    call.add_tensor(operands[operand], classes[operand]);
  const Problem problem = describe();
  call.bind("dtype", problem.dtype);
  call.bind("has_bias", has_bias_);
  const Configuration configuration = choose_configuration(problem, device);
  call.bind(configuration);
  call.bind("is_split", configuration.splits > 1);
  if (configuration.splits > 1) {
    TensorArgument partials = executor.workspace(
        DType::Float32, {problem.batch, configuration.splits, problem.m, problem.n}, Rows::Aligned);
    const TensorClass partials_class = classify_row_major(partials);
    call.add_tensor(partials, partials_class);
  }
  executor.launch(call);
}

}  // namespace tlt::jit
