#include "families/gemm/realign.h"

#include <algorithm>
#include <utility>

#include "families/gemm/tuning.h"
#include "families/gemm/weight_tiles.h"
#include "jit/configurations.h"
#include "jit/tensor_class.h"
#include "kernels/float8.h"
#include "kernels/realign.h"

namespace tlt::jit {
namespace {

using enum GemmOperands::Name;

constexpr int64_t kFewestUses = 256;                   ///< Of each element.
constexpr int64_t kFewestProducts = int64_t{1} << 28;  ///< Which pay for one more launch.
constexpr int64_t kRunRows = 256;                      ///< Divides a run of rows into whole tiles.

bool is_misaligned(const TensorArgument& matrices) {
  return matrices.rank > 0 && !is_vectorizable(classified(matrices).known);
}

/// An operand that the batch shares is copied once.
int64_t items_of(const TensorArgument& matrices) {
  return matrices.strides[0] == 0 ? 1 : matrices.sizes[0];
}

/// A copy of those items, as the whole batch again.
TensorArgument as_many_as(const TensorArgument& matrices, TensorArgument copy) {
  if (copy.sizes[0] != matrices.sizes[0]) copy.strides[0] = 0;
  copy.sizes[0] = matrices.sizes[0];
  return copy;
}

int64_t bytes_of_row(const TensorArgument& matrices) {
  return items_of(matrices) * matrices.sizes[2] * size_in_bytes(matrices.dtype);
}

/// A workspace that lies the same way as its operand.
class Copy {
 public:
  Copy(const TensorArgument& largest, Executor& executor)
      : executor_(executor), by_columns_(classified(largest).known.unit_dimension == 1) {
    const auto sizes = largest.transposed_if(by_columns_).sizes;
    room_ =
        executor.workspace(largest.dtype, {items_of(largest), sizes[1], sizes[2]}, Rows::Aligned);
  }

  TensorArgument of(const TensorArgument& matrices) {
    Operand source = matrices.transposed_if(by_columns_);
    source.sizes[0] = room_.sizes[0];
    if (source.strides[2] == 1) source.known.unit_dimension = 2;
    // Told of the alignment, a thread would take a whole vector, and its loads would not coalesce.
    Operand target{room_, {.unit_dimension = 2}};
    target.sizes = source.sizes;
    kernels::realign::Realign{.source = source, .target = target}.launch(executor_);
    return as_many_as(matrices, target).transposed_if(by_columns_);
  }

 private:
  Executor& executor_;
  bool by_columns_;
  TensorArgument room_;
};

Matrices rows_of(Matrices matrices, int64_t first, int64_t count) {
  for (int name = 0; name < kCount; ++name) {
    TensorArgument& each = matrices[name];
    if (each.rank == 0 || GemmOperands::is_right(name)) continue;
    const int64_t skipped = first * each.strides[1] * size_in_bytes(each.dtype);
    if (each.data != nullptr) each.data = static_cast<std::byte*>(each.data) + skipped;
    each.sizes[1] = count;
  }
  return matrices;
}

/// Only if every operand is then aligned. Shapes that share their tiles get one answer.
bool pays(const Matrices& matrices, const Device& device, int64_t most_bytes) {
  const TensorArgument& a = matrices[kA];
  const TensorArgument& out = matrices[kOut];
  if (device.target->platform == Platform::Cpu || !is_narrow_float(a.dtype) || a.sizes[2] == 0)
    return false;
  if (is_batch_invariant()) return false;  // The answer depends on m, and changes the kernel.
  const Problem problem =
      Problem{&tunable_gemm(), a.dtype, out.sizes[0], out.sizes[1], out.sizes[2], a.sizes[2]}
          .rounded();
  if (problem.m * problem.n < kFewestProducts / problem.k / problem.batch) return false;
  const auto suits = [&](const TensorArgument& operand, int64_t uses, int64_t rows) {
    return !is_misaligned(operand) ||
           (uses >= kFewestUses && rows <= most_bytes / bytes_of_row(operand));
  };
  return suits(a, problem.n, std::min(kRunRows, a.sizes[1])) &&
         suits(matrices[kB], problem.m, a.sizes[2]) && suits(matrices[kUp], problem.m, a.sizes[2]);
}

}  // namespace

TensorArgument copy_to_rows(const TensorArgument& matrices, Executor& executor) {
  TensorArgument source = as_batch(matrices);
  source.sizes[0] = items_of(source);
  const TensorArgument rows = executor.workspace(
      source.dtype, {source.sizes[0], source.sizes[1], source.sizes[2]}, Rows::Aligned);
  kernels::realign::Realign{.source = classified(source), .target = classified(rows)}.launch(
      executor);
  if (matrices.rank == 2) {
    return {.data = rows.data,
            .dtype = rows.dtype,
            .rank = 2,
            .sizes = matrices.sizes,
            .strides = {rows.strides[1], 1}};
  }
  return as_many_as(matrices, rows);
}

TensorArgument relabelled(const TensorArgument& matrices, Executor& executor) {
  const bool by_columns = classified(matrices).known.unit_dimension == 1;
  TensorArgument source = matrices.transposed_if(by_columns);
  source.dtype = DType::UInt8;
  source.sizes[0] = std::min(items_of(matrices), matrices.sizes[0]);
  TensorArgument target = executor.workspace(
      DType::UInt8, {source.sizes[0], source.sizes[1], source.sizes[2]}, Rows::Aligned);
  kernels::float8::Relabel{.source = classified(source), .target = classified_row_major(target)}
      .launch(executor);
  target.dtype = DType::Float8Z;
  return as_many_as(matrices, target).transposed_if(by_columns);
}

void with_aligned_rows(const Matrices& given, Executor& executor,
                       const std::function<void(const Matrices&)>& launch, int64_t most_bytes) {
  if (!pays(given, executor.device(), most_bytes)) return launch(given);
  Matrices matrices = given;
  for (const auto name : {kB, kUp}) {
    if (is_misaligned(given[name])) matrices[name] = Copy(given[name], executor).of(given[name]);
  }
  if (!is_misaligned(given[kA])) return launch(matrices);

  const int64_t m = given[kA].sizes[1];
  const int64_t most_rows =
      std::max(most_bytes / bytes_of_row(given[kA]) / kRunRows * kRunRows, kRunRows);
  const int64_t rows = std::min(round_up(ceil_div(m, ceil_div(m, most_rows)), kRunRows), m);
  Copy copy(rows_of(matrices, 0, rows)[kA], executor);
  for (int64_t first = 0; first < m; first += rows) {
    Matrices part = rows_of(matrices, first, std::min(rows, m - first));
    part[kA] = copy.of(part[kA]);
    launch(part);
  }
}

}  // namespace tlt::jit
