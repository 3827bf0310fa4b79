// Which configuration a call gets: the one on trial in this thread, a tuned one, or else the
// recommended one. After a problem's first call, that costs one lookup.
#pragma once

#include <optional>

#include "jit/device.h"
#include "tuning/problem.h"

namespace tlt::jit {

Configuration choose_configuration(const Problem& problem, const Device& device);

/// From now on, the task and its neighbours get `configuration`.
void set_tuned_configuration(const Task& task, const Configuration& configuration);
void forget_tuned_configurations();

/// What the autotuner asks of one thread's calls.
struct Trial {
  std::optional<Configuration> configuration;  ///< To use, whatever the problem.
  /// How far calls go. Short of the launch, results are left uninitialised.
  enum class Until : uint8_t { Chosen, Compiled, Launched } until = Until::Launched;
  Options options{};           ///< For users' programs. The operators take only its `schedule`.
  std::optional<Task> task{};  ///< The last call's.
};

/// Null outside a trial.
Trial* current_trial();
Trial* exchange_trial(Trial* trial);

}  // namespace tlt::jit
