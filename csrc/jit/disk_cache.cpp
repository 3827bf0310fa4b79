#include "jit/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cstdio>

#include "jit/serialize.h"
#include "runtime/system.h"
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

/// Entries hold code that we run, so nobody but this user and root may be able to change them.
bool is_private(const std::string& folder) {
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) return false;
  const bool trusted_owner = status.st_uid == geteuid() || status.st_uid == 0;
  if (trusted_owner && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0) return true;
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    std::fprintf(stderr,
                 "tilelang_torch: not caching kernels in %s, which other users can write. Run "
                 "`chmod go-w` on it, or set TILELANG_TORCH_CACHE_DIR to a folder of your own.\n",
                 folder.c_str());
  }
  return false;
}

void create_private_folders(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), S_IRWXU);
  }
}

std::string entry_path(const std::string& folder, const DiskKey& key) {
  std::array<char, 16> digits{};
  char* end = std::to_chars(digits.begin(), digits.end(), checksum(key.text), 16).ptr;
  return cat(folder, "/", key.label, "-", std::string_view(digits.data(), end));
}

void write_files(const std::string& entry, const DiskKey& key, const Build& build,
                 const std::string& source_suffix) {
  runtime::write_file(entry + "/build", serialize(key.text, build));
  runtime::write_file(entry + "/report", build.plan.report);
  for (size_t i = 0; i < build.binaries.size(); ++i) {
    const KernelPlan& kernel = build.plan.kernels[i];
    runtime::write_file(cat(entry, "/", kernel.name, source_suffix), kernel.source.text());
    runtime::write_file(cat(entry, "/", kernel.name, ".log"), build.binaries[i].log);
  }
}

}  // namespace

std::optional<Build> read_from_disk(const DiskKey& key) {
  const std::optional<std::string> folder = configured_folder();
  if (!folder || !is_private(*folder)) return std::nullopt;
  const std::optional<std::string> bytes = runtime::read_file(entry_path(*folder, key) + "/build");
  return bytes ? deserialize(key.text, *bytes) : std::nullopt;
}

void write_to_disk(const DiskKey& key, const Build& build, const std::string& source_suffix) {
  const std::optional<std::string> folder = configured_folder();
  if (!folder) return;
  create_private_folders(*folder);
  if (!is_private(*folder)) return;
  try {
    const runtime::TemporaryFolder draft(*folder);
    write_files(draft.path(), key, build, source_suffix);
    const std::string entry = entry_path(*folder, key);
    const auto publish = [&] { return std::rename(draft.path().c_str(), entry.c_str()) == 0; };
    if (publish() || read_from_disk(key)) return;
    runtime::remove_folder(entry);
    publish();
  } catch (const UserError&) {
    return;  // A full or read-only disk costs the next process a compilation.
  }
}

}  // namespace tlt::jit
