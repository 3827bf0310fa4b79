#include "families/gemm/grouped.h"

#include "families/gemm/realign.h"
#include "families/gemm/tuning.h"
#include "jit/spills.h"
#include "jit/tensor_class.h"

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

/// A gathered tile cannot be multicast, so the blocks of a cluster must share the other one.
Configuration for_gathers(Configuration tile, bool gathers_a, bool gathers_b) {
  if (gathers_a) tile.cluster_x = 1;
  if (gathers_b) tile.cluster_y = 1;
  return tile;
}

}  // namespace

Operand loaded_by_rows(const TensorArgument& matrix, Executor& executor) {
  const Operand operand = cut_by_rows(matrix);
  const bool pays = operand.known.unit_dimension == 0 && is_narrow_float(matrix.dtype) &&
                    executor.device().target->platform != Platform::Cpu && !matrix.is_empty();
  return pays ? classified_row_major(copy_to_rows(matrix, executor)) : operand;
}

void launch_rows(kernels::grouped::GroupedGemm call, Executor& executor) {
  if (call.out.is_empty()) return;
  // TMA is slower over a tile that ends early, and another run's rows only cost their bytes.
  call.reads_on = executor.device().target->tensor_copies;
  const int64_t rows = call.out.sizes[0];
  const auto [groups, length] = even_runs(rows, call.offs.sizes[0]);
  const bool is_gated = call.up.is_given();
  const Problem problem{.program = &tunable_grouped_gemm(),
                        .dtype = call.a.dtype,
                        .batch = groups,
                        .m = length,
                        .n = call.out.sizes[1],
                        .k = call.a.sizes[1],
                        .aligned = is_vectorizable(call.a.known) && is_vectorizable(call.b.known) &&
                                   (!is_gated || is_vectorizable(call.up.known)),
                        .variant = call.b.known.unit_dimension == 1,
                        .elaborate = is_gated,
                        .is_upright = !is_vectorizable(call.out.known)};
  const auto launch = [&](const Configuration& configuration, Executor& destination) {
    call.configure(for_gathers(configuration, call.sources.is_given(), false));
    call.slots = plan_slots(rows, call.offs.sizes[0], configuration.block_m);
    call.launch(destination);
  };
  launch_configured(problem, executor, std::cref(launch));
}

void launch_sums(kernels::grouped::GroupedSums call, Executor& executor) {
  if (call.out.is_empty()) return;
  const int64_t rows = (call.a_sources.is_given() ? call.a_sources : call.a).sizes[0];
  const Problem problem{.program = &tunable_grouped_sums(),
                        .dtype = call.a.dtype,
                        .batch = call.out.sizes[0],
                        .m = call.out.sizes[1],
                        .n = call.out.sizes[2],
                        .k = ceil_div(rows, call.out.sizes[0]),
                        .aligned = is_vectorizable(call.a.known) && is_vectorizable(call.b.known),
                        .is_upright = true};
  const auto launch = [&](const Configuration& configuration, Executor& destination) {
    call.configure(
        for_gathers(configuration, call.a_sources.is_given(), call.b_sources.is_given()));
    call.launch(destination);
  };
  launch_configured(problem, executor, std::cref(launch));
}

void launch_grouped_gemm(const TensorArgument& a, const TensorArgument& b,
                         const TensorArgument& offs, const TensorArgument& out,
                         Executor& executor) {
  if (b.rank == 3) {
    launch_rows({.a = loaded_by_rows(a, executor),
                 .b = classified(b),
                 .offs = offs,
                 .out = classified_row_major(out),
                 .clears_rest = true},
                executor);
  } else if (a.rank == 3) {
    launch_rows({.a = loaded_by_rows(b.transposed_if(true), executor),
                 .b = classified(a.transposed_if(true)),
                 .offs = offs,
                 .out = cut_by_rows(out.transposed_if(true)),
                 .clears_rest = true},
                executor);
  } else {
    launch_sums({.a = loaded_by_rows(a.transposed_if(true), executor),
                 .b = loaded_by_rows(b, executor),
                 .offs = offs,
                 .out = classified_row_major(out)},
                executor);
  }
}

}  // namespace tlt::jit
