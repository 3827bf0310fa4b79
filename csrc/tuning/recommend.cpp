#include "tuning/recommend.h"

#include <algorithm>
#include <utility>

#include "tuning/tunable.h"

namespace tlt {
namespace {

Workload workload_of(const Problem& problem, const Configuration& tile, const Target& target) {
  std::map<std::string, int64_t> values = problem.program->values(problem, target);
  values.insert({{"dtype", static_cast<int64_t>(problem.dtype)},
                 {"block_m", tile.block_m},
                 {"block_n", tile.block_n},
                 {"block_k", tile.block_k},
                 {"block_v", tile.block_v},
                 {"is_split", tile.splits > 1},
                 {"splits", tile.splits}});
  return measure_workload(problem.program->parsed(), values);
}

}  // namespace

std::vector<Candidate> rank_configurations(const Task& given) {
  const Task task = given.rounded();
  const Problem& problem = task.problem;
  std::map<std::array<int, 4>, Workload> workloads;  // The other knobs leave the work as it is.
  std::vector<Candidate> ranking;
  for (const Configuration& each : SearchSpace(task).configurations()) {
    const auto [known, is_new] =
        workloads.try_emplace({each.block_m, each.block_n, each.block_k, each.splits});
    if (is_new) known->second = workload_of(problem, each, *task.target);
    ranking.push_back({each, estimate(known->second, each, task)});
  }
  // Where only the rows are chosen, each number of them comes with its first configuration that
  // fits. The tuner tries the rest.
  std::map<int, Configuration> usual;
  for (const auto& [each, estimate] : ranking) {
    if (estimate.objection.empty()) usual.try_emplace(each.block_m, each);
  }
  std::ranges::stable_sort(ranking, {}, [&](const Candidate& candidate) {
    const auto& [each, estimate] = candidate;
    if (!estimate.objection.empty()) return std::pair<int, double>(2, each.block_m);
    const bool is_usual = !problem.program->has_fixed_widths || usual.at(each.block_m) == each;
    return std::pair(is_usual ? 0 : 1, estimate.microseconds);
  });
  return ranking;
}

}  // namespace tlt
