#include "jit/compile_together.h"

#include "jit/configurations.h"
#include "jit/find_build.h"
#include "jit/once_map.h"

namespace tlt::jit {
namespace {

struct PlacedKey {
  Key key;
  const Target* target;
  bool simulated;

  bool operator==(const PlacedKey&) const = default;
  struct Hash {
    size_t operator()(const PlacedKey& each) const { return each.key.hash(); }
  };
};

/// True once for each key.
bool is_new(const Key& key, const Device& device) {
  static auto& seen = *new OnceMap<PlacedKey, bool, PlacedKey::Hash>;
  bool is_first = false;
  seen.get({key, device.target, device.simulated}, [&] { return is_first = true; });
  return is_first;
}

}  // namespace

void CompileTogether::launch(const Call& call) {
  if (!device().absent && current_trial() == nullptr && is_new(call.key(), device())) {
    // A failure stays in its future. The launch then compiles again, and reports it.
    builds_.push_back(std::async([key = call.key(), place = device()] { find_build(key, place); }));
  }
  if (builds_.empty()) return destination_.launch(call);
  waiting_.push_back(call);
}

void CompileTogether::finish() {
  for (const Call& call : waiting_) destination_.launch(call);
  waiting_.clear();
  builds_.clear();
}

}  // namespace tlt::jit
