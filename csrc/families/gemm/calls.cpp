#include "families/gemm/calls.h"

#include <algorithm>
#include <utility>

#include "families/gemm/block_scales.h"
#include "families/gemm/realign.h"
#include "families/gemm/tuning.h"
#include "families/gemm/weight_tiles.h"
#include "jit/spills.h"
#include "jit/tensor_class.h"
#include "kernels/epilogue.h"
#include "kernels/gemm.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

using enum GemmOperands::Name;

/// A batch dimension or M, with its stride in each operand.
struct Dimension {
  int64_t size = 1;
  std::array<int64_t, kCount> strides{};
};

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

/// Where the device's float8 is FNUZ, E4M3 operands are replaced by copies of half their values.
/// Returns whether they were.
bool adapt_float8(Matrices& matrices, Executor& executor) {
  const Target& target = *executor.device().target;
  const DType dtype = matrices[kA].dtype;
  if (!is_float8(dtype) || target.float8().value_or(dtype) == dtype) return false;
  require(dtype == DType::Float8, "scaled_gemm: a has dtype ", dtype, ", but ", target.name,
          " multiplies ", *target.float8(), ". Quantise a and b to that format.");
  for (const auto name : {kA, kB}) matrices[name] = relabelled(matrices[name], executor);
  return true;
}

/// Takes into `inner` the dimension just outside it, if together they step evenly.
bool absorb(Dimension& inner, const Dimension& outer) {
  if (inner.size == 1) {
    inner = outer;
    return true;
  }
  if (inner.size * outer.size > kMaxSize) return false;
  for (int name = 0; name < kCount; ++name) {
    if (outer.strides[name] != inner.size * inner.strides[name]) return false;
  }
  inner.size *= outer.size;
  return true;
}

void launch_one(const Matrices& matrices, const GemmOperands& given, bool is_relabelled,
                Executor& executor) {
  if (matrices[kBlockScaleA].rank > 0)
    return launch_block_gemm(matrices, {}, is_relabelled, executor);
  const Device& device = executor.device();
  std::array<Operand, kCount> operands;
  for (int name = 0; name < kCount; ++name) {
    if (matrices[name].rank == 0) continue;
    const bool is_result = name == kOut || name == kProduct || name == kUpProduct;
    operands[name] = (is_result ? classified_row_major : classified)(matrices[name]);
  }
  const DType dtype = operands[kA].dtype;
  const bool is_gated = operands[kUp].is_given();
  const bool promotes = is_float8(dtype) && !given.fast_sums && device.target->warpgroup_gemm;
  const bool loads_tiles = std::ranges::any_of(std::array{kBias, kResidual}, [&](auto name) {
    return form_of(matrices[name], false) == kernels::epilogue::kByElement;
  });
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
                   .elaborate = is_gated || promotes,
                   .is_upright = operands[kA].known.unit_dimension != 2 ||
                                 !is_half(operands[kOut].dtype) || !is_aligned(kOut) ||
                                 loads_tiles};
  };
  const bool transposed = !is_gated && prefers_transpose(describe(), *device.target);
  if (transposed) {
    std::swap(operands[kA], operands[kB]);
    for (Operand& operand : operands) transpose(operand);
  }

  kernels::gemm::Gemm call{.a = operands[kA],
                           .b = operands[kB],
                           .out = operands[kOut],
                           .product = operands[kProduct],
                           .up = operands[kUp],
                           .up_product = operands[kUpProduct],
                           .promotes = promotes};
  const Problem problem = describe();
  call.is_relabelled = is_relabelled;
  call.stays_inside = device.target->tensor_copies && problem.is_plain();
  const auto add = [&](GemmOperands::Name name, Operand& operand, int64_t& form) {
    operand = operands[name];
    form = form_of(matrices[name], transposed);
    // A thread loads only a few of these, one at a time.
    if (form == kernels::epilogue::kByRow) operand.known = {};
  };
  add(kBias, call.bias, call.bias_form);
  add(kUpBias, call.up_bias, call.up_bias_form);
  add(kResidual, call.residual, call.residual_form);
  add(kScaleA, call.scale_a, call.scale_a_form);
  add(kScaleB, call.scale_b, call.scale_b_form);
  if (given.activation != nullptr) call.activation = {{given.activation}};
  if (is_gated) call.gate = {{&kernels::epilogue::kMultiply}};

  const auto launch = [&](const Configuration& configuration, Executor& destination) {
    call.configure(configuration);
    call.splits = configuration.splits;
    call.is_split = configuration.splits > 1;
    call.strip_count = promotes ? strip_count(configuration) : 1;
    call.has_few_rows = call.stays_inside && problem.rounded().m < configuration.block_m;
    call.launch(destination);
  };
  launch_configured(problem, executor, std::cref(launch));
}

}  // namespace

void launch_gemm(const GemmOperands& given, Executor& executor) {
  const auto& tensors = given.tensors;
  const TensorArgument& out = *tensors[kOut];
  const auto dimension_at = [&](int place) {
    Dimension dimension{.size = size_from_end(out, place)};
    for (int name = 0; name < kCount; ++name) {
      if (tensors[name])
        dimension.strides[name] = broadcast_stride(*tensors[name], place, dimension.size);
    }
    return dimension;
  };

  Dimension rows = dimension_at(2);
  rows.strides[kB] = rows.strides[kUp] = rows.strides[kBlockScaleB] =
      0;                                  // Every row meets the same b.
  std::array<Dimension, kMaxRank> outer;  // Calls step through these. Unused ones have size 1.
  size_t used = 0;
  for (int place = 3; place <= out.rank; ++place) {
    const Dimension next = dimension_at(place);
    if (next.size == 1) continue;
    const bool shares_b =
        next.strides[kB] == 0 && next.strides[kUp] == 0 && next.strides[kBlockScaleB] == 0;
    const bool merged = used == 0 ? shares_b && absorb(rows, next) : absorb(outer[used - 1], next);
    if (!merged) outer[used++] = next;
  }
  const Dimension batch = std::exchange(*std::ranges::max_element(outer, {}, &Dimension::size), {});

  const int64_t n = size_from_end(out, 1);
  int64_t calls = 1;
  for (const Dimension& dimension : outer) calls *= dimension.size;
  for (int64_t index = 0; index < calls; ++index) {
    Matrices matrices;
    for (int name = 0; name < kCount; ++name) {
      if (!tensors[name]) continue;
      const TensorArgument& tensor = *tensors[name];
      int64_t offset = 0;
      for (int64_t i = 0, rest = index; rest > 0 && tensor.data; rest /= outer[i++].size)
        offset += rest % outer[i].size * outer[i].strides[name];
      const bool is_right = GemmOperands::is_right(name);
      const bool has_own_width = name == kA || name >= kBlockScaleA;
      const int64_t columns = has_own_width ? size_from_end(tensor, 1) : n;
      matrices[name] = {
          .data = static_cast<std::byte*>(tensor.data) + offset * size_in_bytes(tensor.dtype),
          .dtype = tensor.dtype,
          .rank = 3,
          .sizes = {batch.size, is_right ? size_from_end(tensor, 2) : rows.size, columns},
          .strides = {batch.strides[name],
                      is_right ? stride_from_end(tensor, 2) : rows.strides[name],
                      broadcast_stride(tensor, 1, columns)}};
    }
    const bool is_relabelled = adapt_float8(matrices, executor);
    const auto launch = [&](const Matrices& part) {
      launch_one(part, given, is_relabelled, executor);
    };
    with_aligned_rows(matrices, executor, std::cref(launch));
  }
}

void launch_scaled_runs(Matrices matrices, const TensorArgument& offs, Executor& executor) {
  const bool is_relabelled = adapt_float8(matrices, executor);
  launch_block_gemm(matrices, offs, is_relabelled, executor);
}

}  // namespace tlt::jit
