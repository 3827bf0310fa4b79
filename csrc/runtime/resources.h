// What a compiled GPU kernel occupies, as its compiler recorded it. AMD's record is MessagePack,
// but four integers need no library: each directly follows its key.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/toolchain.h"

namespace tlt::runtime {

struct Resources {
  int64_t registers = 0;      ///< Of a thread. On AMD, vector and accumulation registers together.
  int64_t scratch_bytes = 0;  ///< A thread's stack in global memory, spilled registers included.
  int64_t shared_bytes = 0;   ///< Declared in the source; a launch may request more.
  /// The compiler's notes that it gave up an optimisation, such as ptxas serialising wgmma.
  std::vector<std::string> warnings;
};

// The binary holds one kernel. A record that we cannot read gives nothing: the kernel still runs.

/// From ptxas's verbose log.
std::optional<Resources> cuda_resources(const Binary& binary);

/// From the code object's metadata.
std::optional<Resources> hip_resources(const Binary& binary);

/// Whether a code object asks for scratch although it spills no vector register.
bool reserves_idle_scratch(const Binary& binary);

}  // namespace tlt::runtime
