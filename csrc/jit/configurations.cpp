#include "jit/configurations.h"

#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

#include "jit/table_mutex.h"
#include "tuning/recommend.h"

namespace tlt::jit {
namespace {

struct Hash {
  size_t operator()(const Task& task) const {
    const Problem& problem = task.problem;
    auto hash = reinterpret_cast<size_t>(problem.program);
    for (const int64_t size : {problem.batch, problem.m, problem.n, problem.k})
      hash = (hash ^ size) * 0x9e3779b97f4a7c15U;
    return hash;
  }
};

struct Answer {
  Configuration configuration;
  bool is_tuned = false;
};

struct Answers {
  /// Shapes may change for ever, so at this many the recommendations are forgotten.
  static constexpr int kMostRecommended = 16384;

  std::unordered_map<Task, Answer, Hash> known;
  int recommended = 0;

  Configuration recommend(const Task& question, const Configuration& configuration) {
    if (++recommended > kMostRecommended) {
      std::erase_if(known, [](const auto& each) { return !each.second.is_tuned; });
      recommended = 1;
    }
    return known.try_emplace(question, Answer{configuration}).first->second.configuration;
  }
};

Answers& answers() {
  static auto& all = *new Answers;  // Other threads may still call while the process exits.
  return all;
}

thread_local Trial* trial = nullptr;

}  // namespace

Configuration choose_configuration(const Problem& problem, const Device& device) {
  const Task task{problem, device.target, device.processors};
  if (trial != nullptr) {
    trial->task = task;
    if (trial->configuration) return *trial->configuration;
  }
  const Task question = task.rounded();
  {
    const std::shared_lock reading(table_mutex());
    const auto& known = answers().known;
    if (const auto found = known.find(question); found != known.end())
      return found->second.configuration;
  }
  const Candidate best = rank_configurations(task).front();
  const std::scoped_lock writing(table_mutex());
  return answers().recommend(question, best.configuration);
}

void set_tuned_configuration(const Task& task, const Configuration& configuration) {
  const std::scoped_lock writing(table_mutex());
  answers().known[task.rounded()] = {configuration, true};
}

void forget_tuned_configurations() {
  const std::scoped_lock writing(table_mutex());
  answers().known.clear();
}

Trial* current_trial() { return trial; }
Trial* exchange_trial(Trial* next) { return std::exchange(trial, next); }

}  // namespace tlt::jit
