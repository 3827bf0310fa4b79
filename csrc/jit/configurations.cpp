#include "jit/configurations.h"

#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

#include "jit/table_mutex.h"
#include "tuning/recommend.h"

namespace tlt::jit {
namespace {

struct Question {
  Problem problem;
  const Target* target;
  int processors;

  bool operator==(const Question&) const = default;
  struct Hash {
    size_t operator()(const Question& question) const {
      const Problem& problem = question.problem;
      auto hash = reinterpret_cast<size_t>(problem.program);
      for (const int64_t size : {problem.batch, problem.m, problem.n, problem.k})
        hash = (hash ^ size) * 0x9e3779b97f4a7c15U;
      return hash;
    }
  };
};

struct Answer {
  Configuration configuration;
  bool is_tuned = false;
};

struct Answers {
  /// Shapes may change for ever, so at this many the recommendations are forgotten.
  static constexpr int kMostRecommended = 16384;

  std::unordered_map<Question, Answer, Question::Hash> known;
  int recommended = 0;

  Configuration recommend(const Question& question, const Configuration& configuration) {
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
  if (trial != nullptr) {
    trial->problem = problem;
    trial->device = device;
    if (trial->configuration) return *trial->configuration;
  }
  const Question question{problem.rounded(), device.target, device.processors};
  {
    const std::shared_lock reading(table_mutex());
    const auto& known = answers().known;
    if (const auto found = known.find(question); found != known.end())
      return found->second.configuration;
  }
  const Candidate best = rank_configurations(problem, *device.target, device.processors).front();
  const std::scoped_lock writing(table_mutex());
  return answers().recommend(question, best.configuration);
}

void set_tuned_configuration(const Problem& problem, const Target& target, int processors,
                             const Configuration& configuration) {
  const std::scoped_lock writing(table_mutex());
  answers().known[{problem.rounded(), &target, processors}] = {configuration, true};
}

void forget_tuned_configurations() {
  const std::scoped_lock writing(table_mutex());
  answers().known.clear();
}

Trial* current_trial() { return trial; }
Trial* exchange_trial(Trial* next) { return std::exchange(trial, next); }

}  // namespace tlt::jit
