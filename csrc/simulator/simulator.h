// Runs a GPU kernel's own source on the host, and checks its accesses and synchronisation.
// The caller compiles `host_source` with `compiler_flags` into a shared library, loads it, and
// hands its symbol `kEntryPoint` to `run`. docs/simulator.md describes the model and its limits.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "support/plan.h"
#include "target/target.h"

namespace tlt::simulator {

/// Totals over a launch. An instruction counts once for each warp that executes it.
struct Statistics {
  int64_t shared_reads = 0;
  int64_t shared_writes = 0;
  int64_t bank_conflicts = 0;       ///< Extra passes that those reads and writes needed.
  int64_t matrix_instructions = 0;  ///< MFMA, mma.sync and wgmma.
  int64_t tensor_copies = 0;        ///< TMA loads, stores and adds.
  std::map<std::string, int64_t> conflicts_by_line;  ///< Keyed by "file:line".

  Statistics& operator+=(const Statistics& other);
};

inline constexpr const char* kEntryPoint = "simulated_kernel";

/// The kernel's source with the simulator's instructions in place of the target's.
std::string host_source(const KernelPlan& kernel, const Target& target);

/// Every flag that g++ or clang++ needs for `host_source`, except the input and the output.
std::vector<std::string> compiler_flags();

/// Runs the launch on the calling thread, over tensors in host memory. Thread-safe and
/// deterministic. Throws a UserError that describes the kernel's first fault.
Statistics run(void* entry_point, const KernelPlan& kernel, const Arguments& arguments,
               const Target& target);

}  // namespace tlt::simulator
