#include "jit/spills.h"

#include <algorithm>

#include "jit/configurations.h"
#include "jit/find_build.h"
#include "jit/once_map.h"
#include "jit/warming.h"
#include "support/error.h"
#include "tuning/tunable.h"

namespace tlt::jit {
namespace {

/// The scratch of a substitute that cannot be built.
constexpr int64_t kUnusable = INT64_MAX / 2;

class Rehearsal final : public Executor {
 public:
  /// `all`, if given, receives every key.
  Rehearsal(const Task& task, const Device& device, std::vector<Key>* all = nullptr)
      : name_(task.problem.program->name), device_(device), all_(all) {}

  [[nodiscard]] const Device& device() const override { return device_; }
  /// A null pointer is aligned as a real workspace is.
  void allocate(TensorArgument& /*workspace*/) override {}
  void launch(const Call& call) override {
    if (key_.program == nullptr || key_.program->name != name_ || call.key().program->name == name_)
      key_ = call.key();
    if (all_ != nullptr) all_->push_back(call.key());
  }

  /// Of the program that the configuration is for. One that borrows its tiles is launched last.
  const Key& key_for(const Configuration& configuration, const ConfiguredLaunch& launch) {
    launch(configuration, *this);
    invariant(key_.program != nullptr, "a call configured for ", name_, " launches nothing");
    return key_;
  }

 private:
  std::string_view name_;
  const Device& device_;
  std::vector<Key>* all_;
  Key key_;
};

struct TargetKey {
  Key key;
  const Target* target;

  bool operator==(const TargetKey&) const = default;
  struct Hash {
    size_t operator()(const TargetKey& each) const { return each.key.hash(); }
  };
};

/// The failure of a first choice is the caller's to see.
int64_t scratch_under(const Key& key, const Device& device, bool is_first) {
  static auto& known = *new OnceMap<TargetKey, int64_t, TargetKey::Hash>;
  return known.get({key, device.target}, [&] {
    try {
      return scratch_of(find_build(key, device), device);
    } catch (const std::exception&) {
      if (is_first) throw;
      return kUnusable;
    }
  });
}

const Configuration& least_spilled(const Task& task, const Choice& choice, const Device& device,
                                   const ConfiguredLaunch& launch) {
  const auto& [configurations, count] = choice.shortlist;
  std::array<int64_t, Shortlist::kLongest> bytes{};
  int64_t least = kUnusable;
  for (int i = 0; i < count && least > 0; ++i) {
    Rehearsal rehearsal(task, device);
    bytes.at(i) = scratch_under(rehearsal.key_for(configurations.at(i), launch), device, i == 0);
    least = std::min(least, bytes.at(i));
  }
  size_t used = 0;
  while (bytes.at(used) > 2 * least) ++used;
  if (Trial* trial = current_trial(); trial != nullptr && bytes[0] > 0) {
    trial->spills.push_back({task, choice.origin == Choice::Origin::Tuned, configurations[0],
                             bytes[0], configurations.at(used), bytes.at(used)});
  }
  return configurations.at(used);
}

/// A thread that warms compiles only at the end, so it is told what might be needed.
void note_substitutes(const Task& task, const Shortlist& shortlist, const Device& device,
                      const ConfiguredLaunch& launch) {
  std::vector<Warming::Substitute> substitutes(shortlist.count - 1);
  for (size_t i = 0; i < substitutes.size(); ++i) {
    Rehearsal rehearsal(task, device, &substitutes[i].keys);
    substitutes[i].configured = rehearsal.key_for(shortlist.configurations.at(i + 1), launch);
  }
  Rehearsal rehearsal(task, device);
  current_warming()->note(rehearsal.key_for(shortlist.configurations[0], launch), substitutes);
}

bool compiles_for_amd(const Device& device) {
  const Trial* trial = current_trial();
  return device.target->platform == Platform::Hip && !device.simulated &&
         (trial == nullptr || trial->until != Trial::Until::Chosen) &&
         (!device.absent || current_warming()->has_bundle());
}

}  // namespace

void launch_configured(const Problem& problem, Executor& executor, const ConfiguredLaunch& launch) {
  const Device& device = executor.device();
  const Choice choice = look_up_choice(problem, device);
  const Configuration& first = choice.shortlist.configurations[0];
  // Without a substitute there is nothing to decide, though a trial still hears of a spill.
  const bool stands = choice.origin == Choice::Origin::OnTrial ||
                      (choice.shortlist.count == 1 && current_trial() == nullptr);
  if (stands || !compiles_for_amd(device)) return launch(first, executor);
  const Task task{problem, device.target, device.processors};
  if (!device.absent) return launch(least_spilled(task, choice, device, launch), executor);
  note_substitutes(task, choice.shortlist, device, launch);
  launch(first, executor);
}

}  // namespace tlt::jit
