#include "tuning/configure.h"

#include "support/arithmetic.h"

namespace tlt {

Tiling configure(const GemmProblem& /*problem*/, const Target& /*target*/, int /*processors*/) {
  return {128, 128, 64, 256, 2};
}

Tiling configure(const AttentionProblem& problem, const Target& /*target*/, int /*processors*/) {
  return {64, 64, static_cast<int>(round_up(problem.head_size, 32)), 128, 2};
}

}  // namespace tlt
