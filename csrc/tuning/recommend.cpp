#include "tuning/recommend.h"

#include <algorithm>
#include <utility>

#include "tuning/tunable.h"

namespace tlt {
namespace {

Workload workload_of(const Problem& problem, const Configuration& tile, const Target& target) {
  std::map<std::string, int64_t> values = problem.program->values(problem, tile, target);
  values.insert({{"dtype", static_cast<int64_t>(problem.dtype)},
                 {"block_m", tile.block_m},
                 {"block_n", tile.block_n},
                 {"block_k", tile.block_k},
                 {"block_v", tile.block_v},
                 {"is_split", tile.splits > 1},
                 {"splits", tile.splits}});
  return measure_workload(problem.program->parsed(), values);
}

/// Those of the whole block, since more threads each have fewer.
int registers_of(const Candidate& candidate) {
  return candidate.estimate.registers * candidate.configuration.threads;
}

/// A family may offer only one tile. So there are also this one with half its columns, and with
/// half its rows as well.
std::vector<Candidate> halves_of(Configuration tile, const Task& task) {
  constexpr int kSmallestSide = 16;
  std::vector<Candidate> halves;
  for (int Configuration::* side : {&Configuration::block_n, &Configuration::block_m}) {
    if (tile.*side % (2 * kSmallestSide) != 0) continue;
    tile.*side /= 2;
    halves.push_back({tile, estimate(workload_of(task.problem, tile, *task.target), tile, task)});
  }
  return halves;
}

/// The best configuration that gives the bits of the standard problem's.
Configuration invariant_configuration(const Task& task) {
  const Tunable& program = *task.problem.program;
  const auto is_whole = [](const Candidate& each) { return each.configuration.splits == 1; };
  const std::vector<Candidate> standards =
      rank_configurations({program.standard_for(task.problem), task.target, task.processors});
  const Configuration standard = std::ranges::find_if(standards, is_whole)->configuration;
  for (const Candidate& each : rank_configurations(task)) {
    if (is_whole(each) && each.estimate.objection.empty() &&
        program.sum_alike(each.configuration, standard, task))
      return each.configuration;
  }
  return standard;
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

Shortlist recommend(const Task& task) {
  if (task.problem.is_invariant) return {{invariant_configuration(task)}, 1};
  std::vector<Candidate> others = rank_configurations(task);
  Candidate last = others.front();
  Shortlist list{{last.configuration}, 1};
  if (task.target->platform != Platform::Hip) return list;

  for (const Candidate& half : halves_of(last.configuration, task.rounded()))
    others.push_back(half);
  std::ranges::stable_sort(others, {}, [](const auto& each) { return each.estimate.microseconds; });
  for (const Candidate& other : others) {
    if (list.count == Shortlist::kLongest) break;
    if (!other.estimate.objection.empty() || registers_of(other) >= registers_of(last)) continue;
    last = other;
    list.configurations.at(list.count++) = other.configuration;
  }
  return list;
}

}  // namespace tlt
