#include "jit/entries.h"

#include <sys/stat.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "jit/serialize.h"
#include "runtime/system.h"
#include "runtime/trust.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

constexpr size_t kDigits = 16;

std::string as_file_name(std::string_view text) {
  constexpr size_t kLongest = 160;
  std::string name(text.substr(text.size() - std::min(text.size(), kLongest)));
  for (char& c : name) {
    const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    if (!is_letter && (c < '0' || c > '9') && c != '-') c = '_';
  }
  return name;
}

/// Strict, since entries get deleted, and a user may name a folder that holds other things.
bool is_entry_name(std::string_view name) {
  const size_t hyphen = name.find_last_not_of("0123456789abcdef");
  if (hyphen == std::string_view::npos || name.size() - hyphen != 1 + kDigits) return false;
  const std::string_view label = name.substr(0, hyphen + 1);
  return std::ranges::any_of(all_targets(), [&](const Target& target) {
    return label.ends_with(cat("-", target.name, "-")) ||
           label.ends_with(cat("-", target.name, "-simulated-"));
  });
}

bool is_readable(const std::string& folder, const EntryKey& key) {
  try {
    return read_entry(folder, key).has_value();
  } catch (const UserError&) {
    return false;
  }
}

}  // namespace

std::string EntryKey::name() const {
  std::array<char, kDigits + 1> digits{};
  std::snprintf(digits.data(), digits.size(), "%016" PRIx64, checksum(text));
  return cat(as_file_name(label), "-", digits.data());
}

std::optional<Build> read_entry(const std::string& folder, const EntryKey& key,
                                const std::string& within) {
  const auto bytes = runtime::read_trusted_file(folder, cat(within, "/", key.name(), "/build"));
  return bytes ? deserialize(key.text, *bytes) : std::nullopt;
}

void write_entry(const std::string& folder, const EntryKey& key, const Build& build,
                 const std::string& source_suffix, Readers readers) {
  const runtime::TemporaryFolder draft(folder);
  const auto write = [&](const std::string& name, std::string_view contents) {
    const std::string path = cat(draft.path(), "/", name);
    runtime::write_file(path, contents);
    if (readers == Readers::Everyone) runtime::let_everyone_read(path);
  };
  write("build", serialize(key.text, build));
  write("report", build.plan.report);
  for (size_t i = 0; i < build.binaries.size(); ++i) {
    const KernelPlan& kernel = build.plan.kernels[i];
    write(as_file_name(kernel.name) + source_suffix, kernel.source.text());
    write(as_file_name(kernel.name) + ".log", build.binaries[i].log);
  }
  if (readers == Readers::Everyone) runtime::let_everyone_read(draft.path());

  const std::string entry = cat(folder, "/", key.name());
  const auto publish = [&] {
    return std::rename(draft.path().c_str(), entry.c_str()) == 0 || is_readable(folder, key);
  };
  if (publish()) return;
  runtime::remove_folder(entry);
  require(publish(), "cannot replace ", entry, ". Delete it.");
}

std::vector<Entry> list_entries(const std::string& folder) {
  std::vector<Entry> entries;
  for (const std::string& name : runtime::list_folder(folder)) {
    const std::string path = cat(folder, "/", name);
    struct stat status{};
    if (!is_entry_name(name) || lstat(path.c_str(), &status) != 0) continue;
    const double time = status.st_mtim.tv_sec + 1e-9 * status.st_mtim.tv_nsec;
    entries.push_back({name, runtime::bytes_in_folder(path), time});
  }
  std::ranges::sort(entries, std::greater(), &Entry::time);
  return entries;
}

}  // namespace tlt::jit
