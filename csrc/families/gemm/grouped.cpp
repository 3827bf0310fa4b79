#include "families/gemm/grouped.h"

#include "families/gemm/realign.h"
#include "families/gemm/tuning.h"
#include "jit/spills.h"
#include "jit/tensor_class.h"
#include "kernels/grouped.h"

namespace tlt::jit {
namespace {

/// A matrix whose rows the offsets cut. A run may start at any row, so vectors cannot lie along
/// them.
Operand cut_by_rows(const TensorArgument& matrix) {
  Operand operand = classified(matrix);
  if (operand.known.unit_dimension == 0)
    operand.known.aligned = operand.known.whole_vectors = false;
  return operand;
}

/// The same for one that is read. A GPU would load it one element at a time, in each tile that
/// needs it, so it is first copied to rows.
Operand loaded_by_rows(const TensorArgument& matrix, Executor& executor) {
  const Operand operand = cut_by_rows(matrix);
  const bool pays = operand.known.unit_dimension == 0 && is_narrow_float(matrix.dtype) &&
                    executor.device().target->platform != Platform::Cpu && !matrix.is_empty();
  return pays ? classified_row_major(copy_to_rows(matrix, executor)) : operand;
}

void launch_rows(const Operand& a, const Operand& b, const TensorArgument& offs, const Operand& out,
                 Executor& executor) {
  // TMA is slower over a tile that ends early, and another run's rows only cost their bytes.
  kernels::grouped::GroupedGemm call{.a = a,
                                     .b = b,
                                     .offs = offs,
                                     .out = out,
                                     .reads_on = executor.device().target->tensor_copies};
  const int64_t rows = a.sizes[0];
  const auto [groups, length] = even_runs(rows, offs.sizes[0]);
  const Problem problem{.program = &tunable_grouped_gemm(),
                        .dtype = a.dtype,
                        .batch = groups,
                        .m = length,
                        .n = out.sizes[1],
                        .k = a.sizes[1],
                        .aligned = is_vectorizable(a.known) && is_vectorizable(b.known),
                        .variant = b.known.unit_dimension == 1,
                        .is_upright = !is_vectorizable(out.known)};
  const auto launch = [&](const Configuration& configuration, Executor& destination) {
    call.configure(configuration);
    call.slots = plan_slots(rows, offs.sizes[0], configuration.block_m);
    call.launch(destination);
  };
  launch_configured(problem, executor, std::cref(launch));
}

void launch_sums(const Operand& a, const Operand& b, const TensorArgument& offs, const Operand& out,
                 Executor& executor) {
  kernels::grouped::GroupedSums call{.a = a, .b = b, .offs = offs, .out = out};
  const Problem problem{.program = &tunable_grouped_sums(),
                        .dtype = a.dtype,
                        .batch = out.sizes[0],
                        .m = out.sizes[1],
                        .n = out.sizes[2],
                        .k = ceil_div(a.sizes[0], out.sizes[0]),
                        .aligned = is_vectorizable(a.known) && is_vectorizable(b.known),
                        .is_upright = true};
  const auto launch = [&](const Configuration& configuration, Executor& destination) {
    call.configure(configuration);
    call.launch(destination);
  };
  launch_configured(problem, executor, std::cref(launch));
}

}  // namespace

void launch_grouped_gemm(const TensorArgument& a, const TensorArgument& b,
                         const TensorArgument& offs, const TensorArgument& out,
                         Executor& executor) {
  if (b.rank == 3) {
    const Operand rows = loaded_by_rows(a, executor);
    launch_rows(rows, classified(b), offs, classified_row_major(out), executor);
  } else if (a.rank == 3) {
    const Operand rows = loaded_by_rows(b.transposed_if(true), executor);
    launch_rows(rows, classified(a.transposed_if(true)), offs, cut_by_rows(out.transposed_if(true)),
                executor);
  } else {
    const Operand left = loaded_by_rows(a.transposed_if(true), executor);
    const Operand right = loaded_by_rows(b, executor);
    launch_sums(left, right, offs, classified_row_major(out), executor);
  }
}

}  // namespace tlt::jit
