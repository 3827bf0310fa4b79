// Finding the kernels that calls would need on a card that need not be present. While a thread
// warms, its calls on CPU tensors choose their kernels as on that card, and run nothing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jit/call.h"
#include "jit/device.h"

namespace tlt::jit {

class Warming {
 public:
  /// With a `bundle`, throws a UserError if the target's compiler is missing, or that folder cannot
  /// be one. Without, tensors may be on the meta device, and results are.
  Warming(const Target& target, int processors, std::optional<std::string> bundle);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] bool has_bundle() const { return bundle_.has_value(); }

  void note(const Key& key);
  /// The different keys, in the order of their first calls.
  [[nodiscard]] const std::vector<Key>& keys() const { return keys_; }

  /// Builds one key into the bundle, and gives its entry's name. Threads may each take one.
  [[nodiscard]] std::string store(size_t index) const;

 private:
  std::optional<std::string> bundle_;
  Device device_;
  std::string source_suffix_;
  std::vector<Key> keys_;
};

/// Null unless this thread warms.
Warming* current_warming();
Warming* exchange_warming(Warming* warming);

}  // namespace tlt::jit
