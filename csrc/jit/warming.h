// Filling a bundle for a card that need not be present. While a thread warms, its calls on CPU
// tensors choose their kernels as on that card, and run nothing.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "jit/call.h"
#include "jit/device.h"

namespace tlt::jit {

class Warming {
 public:
  /// Throws a UserError if the target's compiler is missing, or `folder` cannot be a bundle.
  Warming(std::string folder, const Target& target, int processors);

  [[nodiscard]] const Device& device() const { return device_; }

  void note(const Key& key);
  /// The number of different keys noted.
  [[nodiscard]] size_t size() const { return keys_.size(); }

  /// Builds one key into the bundle, and gives its entry's name. Threads may each take one.
  [[nodiscard]] std::string store(size_t index) const;

 private:
  struct Hash {
    size_t operator()(const Key& key) const { return key.hash(); }
  };

  std::string folder_;
  Device device_;
  std::string source_suffix_;
  std::unordered_set<Key, Hash> seen_;
  std::vector<Key> keys_;
};

/// Null unless this thread warms.
Warming* current_warming();
Warming* exchange_warming(Warming* warming);

}  // namespace tlt::jit
