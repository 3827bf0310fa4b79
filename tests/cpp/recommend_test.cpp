// Whatever the call, the recommendation has an answer.
#include "tuning/recommend.h"

#include <random>

#include "check.h"
#include "families/attention/tuning.h"
#include "families/gemm/tuning.h"

namespace tlt {
namespace {

/// Sizes lie on both sides of each width at which the tile shapes change.
Problem draw_problem(std::mt19937& random, const Target& target) {
  const auto one_of = [&]<class T>(const std::vector<T>& values) {
    return values[random() % values.size()];
  };
  const std::vector<int64_t> lengths{1, 8, 16, 17, 32, 33, 64, 300, 4096, 100000};
  const std::vector<int64_t> head_sizes{1, 16, 64, 65, 128, 129, 256};

  Problem problem;
  problem.program = one_of(Tunable::all());
  const bool is_gemm = problem.program == &jit::tunable_gemm();
  std::vector<DType> dtypes{DType::Float16, DType::BFloat16, DType::Float32};
  if (const auto float8 = target.float8(); float8 && is_gemm) dtypes.push_back(*float8);
  std::vector<int64_t> widths = is_gemm ? lengths : head_sizes;
  if (problem.program == &jit::tunable_attention(false)) widths.insert(widths.end(), {257, 512});

  problem.dtype = one_of(dtypes);
  problem.batch = one_of(lengths);
  problem.m = one_of(lengths);
  problem.n = one_of(widths);
  problem.k = one_of(widths);
  problem.aligned = random() % 4 != 0;
  problem.variant = random() % 2 == 0;
  problem.elaborate = random() % 2 == 0;
  return problem;
}

TEST(every_problem_has_a_configuration_on_every_target) {
  std::mt19937 random(1);
  for (const Target& target : all_targets()) {
    for (int i = 0; i < 500; ++i) {
      const Problem problem = draw_problem(random, target);
      const Shortlist list = recommend({problem, &target, std::max(target.processors, 1)});
      CHECK(list.count == 1 || (list.count > 1 && target.platform == Platform::Hip));
    }
  }
}

}  // namespace
}  // namespace tlt
