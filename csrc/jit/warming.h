// Finding the kernels that calls would need on a card that need not be present. While a thread
// warms, its calls on CPU tensors choose their kernels as on that card, and run nothing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jit/call.h"
#include "jit/device.h"

namespace tlt::jit {

struct Build;

class Warming {
 public:
  /// With a `bundle`, throws a UserError if the target's compiler is missing, or that folder cannot
  /// be one. Without, tensors may be on the meta device, and results are.
  Warming(const Target& target, int processors, std::optional<std::string> bundle);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] bool has_bundle() const { return bundle_.has_value(); }

  /// What a call launches in another configuration.
  struct Substitute {
    Key configured;         ///< Of the program that the configuration is for.
    std::vector<Key> keys;  ///< With the programs that plan its work.
    bool operator==(const Substitute&) const = default;
  };

  void note(const Key& key);
  /// Those that a call tries in turn if `key` spills. See jit/spills.h.
  void note(const Key& key, const std::vector<Substitute>& substitutes);
  /// The different keys, in the order of their first calls.
  [[nodiscard]] const std::vector<Key>& keys() const { return keys_; }

  /// Builds one key into the bundle, with any substitutes that it needs, and gives its entry's
  /// name. Threads may each take one.
  [[nodiscard]] std::string store(size_t index) const;

 private:
  void add(const Key& key, const Build& build) const;
  void add_substitutes(size_t index) const;
  [[nodiscard]] size_t place_of(const Key& key);

  std::optional<std::string> bundle_;
  Device device_;
  std::string source_suffix_;
  std::vector<Key> keys_;
  /// For each key, the different lists that its calls have.
  std::vector<std::vector<std::vector<Substitute>>> substitutes_;
};

/// Null unless this thread warms.
Warming* current_warming();
Warming* exchange_warming(Warming* warming);

/// Whether calls on this device only say what a bundle must hold.
inline bool fills_bundle(const Device& device) {
  return device.absent && current_warming()->has_bundle();
}

}  // namespace tlt::jit
