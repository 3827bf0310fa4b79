#include "jit/configurations.h"

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

#include "jit/table_mutex.h"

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

using Origin = Choice::Origin;

struct Answers {
  /// Shapes may change for ever, so at this many the recommendations are forgotten.
  static constexpr int kMostRecommended = 16384;

  std::unordered_map<Task, Choice, Hash> known;
  int recommended = 0;

  Choice remember(const Task& question, const Shortlist& shortlist) {
    if (++recommended > kMostRecommended) {
      std::erase_if(known, [](const auto& each) { return each.second.origin != Origin::Tuned; });
      recommended = 1;
    }
    return known.try_emplace(question, Choice{shortlist}).first->second;
  }
};

Answers& answers() {
  static auto& all = *new Answers;  // Other threads may still call while the process exits.
  return all;
}

Task as_tuned(Task task) {
  task.problem.is_brief = task.problem.is_upright = task.problem.is_invariant = false;
  task.problem.function_parts = 0;
  return task;
}

thread_local Trial* trial = nullptr;
std::atomic<bool> batch_invariant = false;

}  // namespace

Choice look_up_choice(const Problem& problem, const Device& device) {
  const Task task{problem, device.target, device.processors};
  if (trial != nullptr) {
    std::erase(trial->tasks, task);
    trial->tasks.push_back(task);
    if (trial->configuration && trial->only.value_or(task) == task)
      return {{{*trial->configuration}, 1}, Origin::OnTrial};
  }
  Task question = task.rounded();
  question.problem.is_invariant = is_batch_invariant();
  question.problem.is_brief &= !question.problem.is_invariant;  // That depends on the batch.
  {
    const std::shared_lock reading(table_mutex());
    const auto& known = answers().known;
    if (question != as_tuned(question) && !question.problem.is_invariant) {
      const auto found = known.find(as_tuned(question));
      if (found != known.end() && found->second.origin == Origin::Tuned) return found->second;
    }
    if (const auto found = known.find(question); found != known.end()) return found->second;
  }
  const Shortlist shortlist = recommend(question);
  const std::scoped_lock writing(table_mutex());
  return answers().remember(question, shortlist);
}

Configuration choose_configuration(const Problem& problem, const Device& device) {
  return look_up_choice(problem, device).shortlist.configurations.front();
}

void set_tuned_configuration(const Task& task, const Configuration& configuration) {
  const std::scoped_lock writing(table_mutex());
  answers().known[as_tuned(task.rounded())] = {{{configuration}, 1}, Origin::Tuned};
}

void forget_tuned_configurations() {
  const std::scoped_lock writing(table_mutex());
  answers().known.clear();
}

bool is_batch_invariant() { return batch_invariant.load(std::memory_order_relaxed); }
bool exchange_batch_invariant(bool mode) { return batch_invariant.exchange(mode); }

Trial* current_trial() { return trial; }
Trial* exchange_trial(Trial* next) { return std::exchange(trial, next); }

}  // namespace tlt::jit
