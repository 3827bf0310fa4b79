// Builds that outlive the process, in a folder private to its user. Whatever goes wrong here is
// only a miss. Past a limit on its size, the entries that were used longest ago go.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "jit/entries.h"

namespace tlt::jit {

std::optional<Build> read_from_cache(const EntryKey& key);
void write_to_cache(const EntryKey& key, const Build& build, const std::string& source_suffix);

/// $TILELANG_TORCH_CACHE_DIR, or ~/.cache/tilelang_torch. It need not exist. Throws a UserError
/// if there is no such path, or if others could change what it holds.
std::string cache_folder();

/// In bytes, from $TILELANG_TORCH_CACHE_MB. Zero turns the cache off.
int64_t cache_limit();

/// Removes the entries, and nothing else that the folder holds. Throws as `cache_folder` does.
void clear_cache();

}  // namespace tlt::jit
