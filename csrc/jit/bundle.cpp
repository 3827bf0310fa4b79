#include "jit/bundle.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <sstream>

#include "jit/source_digest.h"
#include "runtime/system.h"
#include "runtime/trust.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

constexpr std::string_view kTitle = "tilelang_torch bundle";
constexpr std::string_view kFormat = "format 1";

std::string entries_name() { return cat("kernels-", source_digest()); }
std::string entries_folder(const std::string& bundle) { return cat(bundle, "/", entries_name()); }

void check_manifest(const std::string& folder) {
  const std::optional<std::string> manifest = runtime::read_trusted_file(folder, "manifest");
  require(manifest.has_value(), folder, " has no file `manifest` that this user can read. ",
          "Name a folder that `warm` made, or for `warm` a new one.");
  std::istringstream lines(*manifest);
  const auto expect = [&](std::string_view wanted) {
    std::string line;
    std::getline(lines, line);
    if (line == wanted) return;
    std::erase_if(line, [](char c) { return c < ' ' || c > '~'; });
    fail(folder, " is damaged, or from a later release: its manifest has '", line.substr(0, 40),
         "' in place of '", wanted, "'. Run `warm` into a new folder.");
  };
  expect(kTitle);
  expect(kFormat);
}

void check_warmed(const std::string& folder) {
  check_manifest(folder);
  require(access(entries_folder(folder).c_str(), F_OK) == 0, folder,
          " has no kernels of this release. Add them with `warm`, which keeps those of others.");
}

void write_manifest(const std::string& folder) {
  const runtime::TemporaryFolder draft(folder);
  const std::string path = draft.path() + "/manifest";
  runtime::write_file(path, cat(kTitle, "\n", kFormat, "\n"));
  runtime::let_everyone_read(path);
  if (std::rename(path.c_str(), (folder + "/manifest").c_str()) != 0)
    fail("cannot write ", folder, "/manifest: ", runtime::last_system_error());
}

}  // namespace

std::optional<std::string> configured_bundle() {
  return runtime::environment("TILELANG_TORCH_BUNDLE");
}

std::optional<Build> read_from_bundle(const std::string& folder, const EntryKey& key) {
  check_warmed(folder);
  std::optional<Build> build = read_entry(folder, key, entries_name());
  const std::string entry = cat(entries_folder(folder), "/", key.name());
  require(build || access(entry.c_str(), F_OK) != 0, entry,
          " is damaged, or this user cannot read it. Copy the bundle again, or run `warm` again.");
  return build;
}

std::vector<Entry> list_bundle(const std::string& folder) {
  check_warmed(folder);
  runtime::require_trusted(entries_folder(folder));
  return list_entries(entries_folder(folder));
}

void prepare_bundle(const std::string& folder) {
  constexpr int kEveryoneEnters = 0755;
  runtime::create_folders(folder, kEveryoneEnters);
  if (std::ranges::all_of(runtime::list_folder(folder), runtime::TemporaryFolder::is_its_name)) {
    runtime::require_trusted(folder);
    write_manifest(folder);
  }
  check_manifest(folder);
  runtime::create_folders(entries_folder(folder), kEveryoneEnters);
  runtime::let_everyone_read(entries_folder(folder));
}

void add_to_bundle(const std::string& folder, const EntryKey& key, const Build& build,
                   const std::string& source_suffix) {
  check_manifest(folder);
  write_entry(entries_folder(folder), key, build, source_suffix, Readers::Everyone);
}

}  // namespace tlt::jit
