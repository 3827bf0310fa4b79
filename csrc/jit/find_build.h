// Where a key's build comes from.
//
//   made in this process? -> in the bundle? -> in the disk cache? -> compile
//
// Only the last two need the vendor's compiler to be present.
#pragma once

#include "jit/call.h"
#include "jit/entries.h"

namespace tlt::jit {

/// Everything that a build depends on, except the vendor's compiler.
EntryKey entry_key(const Key& key, const Device& device);

/// Skips the first step, for a build that this process will not run. `stored` is its `entry_key`.
Build read_or_compile(const Key& key, const Device& device, EntryKey stored);

/// Thread-safe. The build lasts as long as the process.
const Build& find_build(const Key& key, const Device& device);

}  // namespace tlt::jit
