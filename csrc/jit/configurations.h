// Which configuration a call gets: the one on trial in this thread, a tuned one, or else the
// recommended one. After a problem's first call, that costs one lookup.
#pragma once

#include <optional>
#include <vector>

#include "jit/device.h"
#include "tuning/recommend.h"

namespace tlt::jit {

struct Choice {
  enum class Origin : uint8_t { Recommended, Tuned, OnTrial };

  Shortlist shortlist;  ///< Only a recommendation has substitutes. jit/spills.h tries them.
  Origin origin = Origin::Recommended;
};

Choice look_up_choice(const Problem& problem, const Device& device);

/// The first of the choice, whatever the vendor's compiler makes of it.
Configuration choose_configuration(const Problem& problem, const Device& device);

/// From now on, the task and its neighbours get `configuration`.
void set_tuned_configuration(const Task& task, const Configuration& configuration);
void forget_tuned_configurations();

/// The process's setting under which no result of a sequence or a row depends on the rest of a
/// call.
bool is_batch_invariant();
bool exchange_batch_invariant(bool mode);

/// A call whose first configuration has scratch under the vendor's compiler.
struct Spill {
  Task task;
  bool is_tuned = false;
  Configuration first;
  int64_t first_bytes = 0;
  Configuration used;
  int64_t used_bytes = 0;
};

/// What the autotuner asks of one thread's calls.
struct Trial {
  std::optional<Configuration> configuration;  ///< To use in place of the choice.
  /// How far calls go. Short of the launch, results are left uninitialised.
  enum class Until : uint8_t { Chosen, Compiled, Launched } until = Until::Launched;
  Options options{};            ///< For users' programs. The operators take only its `schedule`.
  bool splits_sums = true;      ///< Whether a call may do that beyond its configuration.
  bool prefers_sums = false;    ///< Whether to add shares up wherever that is right, at any cost.
  bool adapts = true;           ///< Stands for that option.
  std::optional<Task> only{};   ///< If given, other tasks do not take the configuration.
  std::vector<Task> tasks{};    ///< Those of the calls so far, each once. The latest is last.
  std::vector<Spill> spills{};  ///< Of every call that was not given its configuration.
};

/// Null outside a trial.
Trial* current_trial();
Trial* exchange_trial(Trial* trial);

}  // namespace tlt::jit
