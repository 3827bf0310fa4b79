#include "jit/disk_cache.h"

#include <sys/stat.h>
#include <utime.h>

#include <atomic>
#include <charconv>

#include "runtime/system.h"
#include "runtime/trust.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

using runtime::environment;

std::optional<std::string> configured_folder() {
  if (auto chosen = environment("TILELANG_TORCH_CACHE_DIR")) return chosen;
  if (const auto caches = environment("XDG_CACHE_HOME")) return *caches + "/tilelang_torch";
  if (const auto home = environment("HOME")) return *home + "/.cache/tilelang_torch";
  return std::nullopt;
}

std::optional<std::string> usable_folder() {
  if (cache_limit() == 0 || !configured_folder()) return std::nullopt;
  try {
    return cache_folder();
  } catch (const UserError& error) {
    runtime::warn_once(cat("not caching kernels: ", error.what()));
    return std::nullopt;
  }
}

void trim(const std::string& folder, int64_t bytes_to_keep) {
  int64_t bytes = 0;
  for (const Entry& entry : list_entries(folder)) {
    bytes += entry.bytes;
    if (bytes >= bytes_to_keep) runtime::remove_folder(cat(folder, "/", entry.name));
  }
  runtime::TemporaryFolder::remove_abandoned(folder);
}

/// Measuring a large cache is slow on a network's disk. So a process makes some room after its
/// first write, and measures again only when it has filled that room.
void keep_within_limit(const std::string& folder, const std::string& new_entry) {
  static std::atomic<int64_t> unmeasured = INT64_MAX / 2;
  const int64_t room = cache_limit() / 16;
  if ((unmeasured += runtime::bytes_in_folder(cat(folder, "/", new_entry))) <= room) return;
  unmeasured = 0;
  trim(folder, cache_limit() - room);
}

}  // namespace

std::optional<Build> read_from_cache(const EntryKey& key) {
  const std::optional<std::string> folder = usable_folder();
  if (!folder) return std::nullopt;
  try {
    std::optional<Build> build = read_entry(*folder, key);
    if (build) utime(cat(*folder, "/", key.name()).c_str(), nullptr);  // Marks it as used now.
    return build;
  } catch (const UserError&) {
    return std::nullopt;  // Others could change this one entry, so it gets replaced.
  }
}

void write_to_cache(const EntryKey& key, const Build& build, const std::string& source_suffix) {
  const std::optional<std::string> folder = usable_folder();
  if (!folder) return;
  try {
    runtime::create_folders(*folder, S_IRWXU);
    runtime::require_trusted(*folder);  // Another user may have just made it.
    write_entry(*folder, key, build, source_suffix, Readers::Owner);
  } catch (const UserError&) {
    return;  // A full or read-only disk costs the next process a compilation.
  }
  keep_within_limit(*folder, key.name());
}

std::string cache_folder() {
  const std::optional<std::string> folder = configured_folder();
  require(folder.has_value(), "HOME is not set. Set TILELANG_TORCH_CACHE_DIR to a folder.");
  try {
    runtime::require_trusted(*folder);
  } catch (const UserError& error) {
    fail(error.what(), " Or set TILELANG_TORCH_CACHE_DIR to a folder of your own.");
  }
  return *folder;
}

int64_t cache_limit() {
  constexpr uint32_t kDefault = 1024;
  uint32_t megabytes = kDefault;
  if (const std::optional<std::string> text = environment("TILELANG_TORCH_CACHE_MB")) {
    const char* end = text->data() + text->size();
    const auto [stop, error] = std::from_chars(text->data(), end, megabytes);
    if (error != std::errc() || stop != end) {
      runtime::warn_once(cat("TILELANG_TORCH_CACHE_MB is '", *text, "', so the limit stays at ",
                             kDefault, ". Set it to a whole number, with no unit."));
      megabytes = kDefault;
    }
  }
  return int64_t{megabytes} << 20;
}

void clear_cache() { trim(cache_folder(), 0); }

}  // namespace tlt::jit
