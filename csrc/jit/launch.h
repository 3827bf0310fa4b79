// Running a call, and compiling for it when its key is new.
//
// A key that is loaded on its device costs one lookup. Any other goes to jit/find_build.h. Each key
// compiles once, and a thread waits only for the key that it needs.
#pragma once

#include <atomic>
#include <cstdint>

#include "jit/call.h"
#include "jit/device.h"
#include "runtime/launcher.h"

namespace tlt::jit {

/// Launches the program's kernels in order. Thread-safe.
void launch(const Call& call, const Device& device, const runtime::Queue& queue);

/// How long this thread's offloaded kernels took since it last asked, from launch to completion by
/// the host's clock. Copies do not count.
double take_offloaded_seconds();

/// Totals for the process.
struct Counters {
  std::atomic<int64_t> compiles = 0;   ///< Programs compiled.
  std::atomic<int64_t> disk_hits = 0;  ///< Programs read from the disk cache or the bundle instead.
  std::atomic<int64_t> launches = 0;   ///< Kernels launched.
};

Counters& counters();

}  // namespace tlt::jit
