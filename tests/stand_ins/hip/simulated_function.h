// Runs a kernel of a code object in the simulator.
//
// The simulator needs source, which lies beside the code object in the cache or the bundle. Nothing
// else is taken from there: arguments, threads and shared memory come from the metadata and the
// launch. A launcher that disagreed with the vendor's compiler would so get wrong results, as on a
// GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "code_object.h"
#include "support/plan.h"
#include "target/target.h"

namespace tlt::stand_in {

/// The allocation that holds an address. Throws a UserError if the device has none.
using FindAllocation = std::function<std::span<std::byte>(uint64_t address)>;

class SimulatedFunction {
 public:
  /// Compiles for the host. Throws a UserError if the cache lacks the code object.
  SimulatedFunction(const CodeObject& code, KernelMetadata kernel, const Target& target);

  /// The argument segment for `parameters`, each of which points to a value of the recorded size.
  [[nodiscard]] std::vector<std::byte> pack(void* const* parameters) const;

  /// Throws a UserError that describes a fault.
  void run(int64_t blocks, int threads, std::span<const std::byte> segment,
           const FindAllocation& find_allocation) const;

  const KernelMetadata metadata;

 private:
  const Target& target_;
  KernelPlan plan_;
  void* entry_point_;
};

}  // namespace tlt::stand_in
