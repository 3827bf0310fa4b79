#include "tuning/configure.h"

#include "support/arithmetic.h"
#include "tuning/cpu_tiling.h"

namespace tlt {

Tiling configure(const GemmProblem& problem, const Target& target, int processors) {
  if (target.platform == Platform::Cpu) return cpu_tiling(problem, target, processors);
  return {128, 128, 64, 256, 2};
}

Tiling configure(const AttentionProblem& problem, const Target& target, int processors) {
  if (target.platform == Platform::Cpu) return cpu_tiling(problem, target, processors);
  return {64, 64, static_cast<int>(round_up(problem.head_size, 32)), 128, 2};
}

}  // namespace tlt
