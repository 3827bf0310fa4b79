// Builds that outlive the process. Whatever goes wrong here is only a miss.
//
//   ~/.cache/tilelang_torch/          or $TILELANG_TORCH_CACHE_DIR; private to its user
//     gemm-sm_90a-5f0c1e9d2b7a4c33/   published by renaming a finished folder
//       build                         the key, plan and binaries, under one checksum
//       gemm.cu  gemm.log  report     for people; never read back
#pragma once

#include <optional>
#include <string>

#include "jit/build.h"

namespace tlt::jit {

struct DiskKey {
  std::string label;  ///< Starts the entry's name.
  std::string text;   ///< Everything that the build depends on. The entry holds all of it.
};

std::optional<Build> read_from_disk(const DiskKey& key);

/// Replaces a damaged entry. Of several processes that write one entry, the first wins.
void write_to_disk(const DiskKey& key, const Build& build, const std::string& source_suffix);

}  // namespace tlt::jit
