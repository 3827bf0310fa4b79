// A folder of builds. The disk cache is one, and a bundle holds one.
//
//   gemm-sm_90a-5f0c1e9d2b7a4c33/   published by renaming a finished folder
//     build                         the key, plan and binaries, under one checksum
//     gemm.cu  gemm.log  report     for people; no call reads them
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "jit/build.h"

namespace tlt::jit {

struct EntryKey {
  std::string label;  ///< Starts the entry's name: the program's name, a hyphen and the target's.
  std::string text;   ///< Everything that the build depends on. The entry holds all of it.

  /// A file name, whatever the label holds.
  [[nodiscard]] std::string name() const;
};

/// Nothing if the entry is absent or damaged. Throws a UserError if others could have changed it.
/// `within` is the subfolder that holds the entries, if there is one.
std::optional<Build> read_entry(const std::string& folder, const EntryKey& key,
                                const std::string& within = ".");

enum class Readers : uint8_t { Owner, Everyone };

/// Replaces an entry that cannot be read. Of several processes that write one, the first wins.
/// Throws a UserError, and leaves nothing behind, if the disk refuses.
void write_entry(const std::string& folder, const EntryKey& key, const Build& build,
                 const std::string& source_suffix, Readers readers);

struct Entry {
  std::string name;
  int64_t bytes = 0;
  double time = 0;  ///< Of its folder, in seconds since 1970.
};

/// The newest first. Whatever else the folder holds is left out.
std::vector<Entry> list_entries(const std::string& folder);

}  // namespace tlt::jit
