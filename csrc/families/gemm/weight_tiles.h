// The host's side of kernels/weight_tiles.py: what the products with quantised weights share.
#pragma once

#include "families/gemm/runs.h"
#include "jit/spills.h"
#include "jit/tensor_class.h"
#include "kernels/epilogue.h"
#include "tuning/tunable.h"

namespace tlt::jit {

/// It has a plain product's knobs. Its Problem is elaborate if offsets cut the rows, and is then
/// posed as a batch of equal runs.
class TunableWeights : public Tunable {
 public:
  TunableWeights(const auto& call, std::string_view variant) : Tunable(call, variant, "grouped") {}

  void offer(SearchSpace& space) const override;
  [[nodiscard]] std::map<std::string, int64_t> values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& target) const override;
  [[nodiscard]] Habits habits(const Problem& problem, const Configuration& tile,
                              const Target& target) const override;
};

/// How an operand of the epilogue varies over the result.
int form_of(const TensorArgument& matrices, bool transposed = false);

/// The matrices as a batch. A single one is a batch of one.
TensorArgument as_batch(TensorArgument matrices);

/// Completes `problem` from the call's `out` and `offs`, and launches the call. `prepare` sets the
/// program's own fields that depend on the configuration.
void launch_tiles(auto& call, Problem problem, const TensorArgument& bias, Executor& executor,
                  const auto& prepare) {
  call.bias_form = form_of(bias);
  // A thread loads only a few of a row's values, one at a time.
  call.bias = call.bias_form > kernels::epilogue::kByRow ? classified(bias) : bias;
  const int64_t rows = call.out.sizes[1];
  const int64_t groups = call.offs.sizes[0];
  problem.elaborate = call.offs.is_given();
  std::tie(problem.batch, problem.m) =
      problem.elaborate ? even_runs(rows, groups) : std::pair(call.out.sizes[0], rows);
  problem.n = call.out.sizes[2];
  const auto launch = [&](const Configuration& tile, Executor& destination) {
    call.configure(tile);
    call.splits = tile.splits;
    call.is_split = tile.splits > 1;
    call.slots = plan_slots(rows, groups, tile.block_m);
    call.has_few_rows = executor.device().target->tensor_copies && !problem.elaborate &&
                        problem.rounded().m < tile.block_m;
    prepare(tile);
    call.launch(destination);
  };
  launch_configured(problem, executor, std::cref(launch));
}

}  // namespace tlt::jit
