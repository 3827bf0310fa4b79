#include "tuning/recommend.h"

#include <algorithm>
#include <utility>

#include "ir/parser.h"
#include "support/embedded.h"
#include "support/text.h"
#include "tuning/space.h"

namespace tlt {
namespace {

template <Operation Which>
const Program& parsed() {
  static const Program& program = *new Program(
      parse_program(embedded_program(cat(kProgramNames[static_cast<int>(Which)], ".tile"))));
  return program;
}

/// With fewer queries than this, the keys are most likely a cache that has grown past them.
constexpr int64_t kFewestKeys = 1024;

Workload workload_of(const Problem& problem, const Configuration& tile, const Target& target) {
  std::map<std::string, int64_t> values{{"dtype", static_cast<int64_t>(problem.dtype)},
                                        {"block_m", tile.block_m},
                                        {"block_n", tile.block_n},
                                        {"block_k", tile.block_k},
                                        {"block_v", tile.block_v},
                                        {"is_split", tile.splits > 1},
                                        {"splits", tile.splits}};
  if (problem.operation == Operation::Gemm) {
    values.insert({{"batch", problem.batch},
                   {"m", problem.m},
                   {"n", problem.n},
                   {"k", problem.k},
                   {"out_dtype", static_cast<int64_t>(is_float8(problem.dtype) ? DType::BFloat16
                                                                               : problem.dtype)},
                   {is_float8(problem.dtype) ? "promotes" : "is_gated", problem.elaborate}});
    return measure_workload(parsed<Operation::Gemm>(), values);
  }
  const bool on_gpu = target.platform != Platform::Cpu;
  values.insert({{"batch", 1},
                 {"heads", problem.batch},
                 {"kv_heads", problem.batch},
                 {"planes", problem.batch},
                 {"q_length", problem.m},
                 {"kv_length", std::max(problem.m, kFewestKeys)},
                 {"head_size", problem.k},
                 {"value_size", problem.n},
                 {"causal", problem.causal && problem.m >= kFewestKeys},
                 {"late_scale", 1},
                 {"fuses_shift", on_gpu},
                 {"sums_dq", on_gpu}});
  const bool forward = problem.operation == Operation::Attention;
  return measure_workload(
      forward ? parsed<Operation::Attention>() : parsed<Operation::AttentionBackward>(), values);
}

}  // namespace

std::vector<Candidate> rank_configurations(const Problem& given, const Target& target,
                                           int processors) {
  const Problem problem = given.rounded();
  std::map<std::array<int, 4>, Workload> workloads;  // The other knobs leave the work as it is.
  std::vector<Candidate> ranking;
  for (const Configuration& each : list_configurations(problem, target, processors)) {
    const auto [known, is_new] =
        workloads.try_emplace({each.block_m, each.block_n, each.block_k, each.splits});
    if (is_new) known->second = workload_of(problem, each, target);
    ranking.push_back({each, estimate(known->second, each, problem, target, processors)});
  }
  // Lengths change from call to call, and each new choice compiles. So attention's only choice is
  // the number of rows: each comes with its first configuration that fits. The tuner tries the
  // rest.
  std::map<int, Configuration> usual;
  for (const auto& [each, estimate] : ranking) {
    if (estimate.objection.empty()) usual.try_emplace(each.block_m, each);
  }
  std::ranges::stable_sort(ranking, {}, [&](const Candidate& candidate) {
    const auto& [each, estimate] = candidate;
    if (!estimate.objection.empty()) return std::pair<int, double>(2, each.block_m);
    const bool is_usual = problem.operation == Operation::Gemm || usual.at(each.block_m) == each;
    return std::pair(is_usual ? 0 : 1, estimate.microseconds);
  });
  return ranking;
}

}  // namespace tlt
