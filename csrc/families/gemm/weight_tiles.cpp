#include "families/gemm/weight_tiles.h"

#include "families/gemm/tuning.h"

namespace tlt::jit {

void TunableWeights::offer(SearchSpace& space) const {
  (space.problem.elaborate ? tunable_grouped_gemm() : tunable_gemm()).offer(space);
}

/// An uneven run leaves half of its last tile empty, on average.
std::map<std::string, int64_t> TunableWeights::values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& /*target*/) const {
  const int64_t run = std::max<int64_t>(problem.m + tile.block_m / 2, tile.block_m);
  const bool is_grouped = problem.elaborate;
  return {{"batch", is_grouped ? 1 : problem.batch},
          {"matrices", problem.batch},
          {"m", is_grouped ? round_up(problem.batch * run, tile.block_m) : problem.m},
          {"n", problem.n},
          {"k", problem.k},
          {"out_dtype", static_cast<int64_t>(DType::BFloat16)}};
}

Habits TunableWeights::habits(const Problem& problem, const Configuration& tile,
                              const Target& target) const {
  Problem plain = problem;
  plain.variant = plain.elaborate = true;  // Weights lie along k, and threads work in each step.
  if (problem.elaborate && target.tensor_copies) plain.m *= problem.batch;  // Tiles read on.
  return tunable_gemm().habits(plain, tile, target);
}

int form_of(const TensorArgument& matrices, bool transposed) {
  using namespace kernels::epilogue;
  if (matrices.rank == 0) return kAbsent;
  if (matrices.strides[transposed ? 1 : 2] == 0) return kByRow;
  return matrices.strides[transposed ? 2 : 1] == 0 ? kByColumn : kByElement;
}

TensorArgument as_batch(TensorArgument matrices) {
  if (matrices.rank != 2) return matrices;
  matrices.rank = 3;
  matrices.sizes = {1, matrices.sizes[0], matrices.sizes[1]};
  matrices.strides = {0, matrices.strides[0], matrices.strides[1]};
  return matrices;
}

}  // namespace tlt::jit
