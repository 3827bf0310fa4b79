#include "jit/configurations.h"

#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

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
      auto hash = static_cast<size_t>(problem.operation);
      for (const int64_t size : {problem.batch, problem.m, problem.n, problem.k})
        hash = (hash ^ size) * 0x9e3779b97f4a7c15U;
      return hash;
    }
  };
};

struct Answers {
  std::shared_mutex mutex;
  std::unordered_map<Question, Configuration, Question::Hash> known;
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
  auto& [mutex, known] = answers();
  {
    const std::shared_lock reading(mutex);
    if (const auto found = known.find(question); found != known.end()) return found->second;
  }
  const Candidate best = rank_configurations(problem, *device.target, device.processors).front();
  const std::scoped_lock writing(mutex);
  return known.try_emplace(question, best.configuration).first->second;
}

void set_tuned_configuration(const Problem& problem, const Target& target, int processors,
                             const Configuration& configuration) {
  const std::scoped_lock writing(answers().mutex);
  answers().known[{problem.rounded(), &target, processors}] = configuration;
}

void forget_tuned_configurations() {
  const std::scoped_lock writing(answers().mutex);
  answers().known.clear();
}

Trial* current_trial() { return trial; }
Trial* exchange_trial(Trial* next) { return std::exchange(trial, next); }

}  // namespace tlt::jit
