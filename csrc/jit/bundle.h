// Builds made ahead of time, which a server only reads. Their keys leave out the vendor's compiler,
// so the server needs none.
//
//   manifest     "tilelang_torch bundle", "format 1" and "compiler <digest>", a line each
//   kernels/     entries, as jit/entries.h describes them
//
// Every later format keeps the manifest's first two lines.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jit/entries.h"

namespace tlt::jit {

/// $TILELANG_TORCH_BUNDLE.
std::optional<std::string> configured_bundle();

// Each of these throws a UserError unless `folder` is a bundle of this compiler's that only this
// user and root can change.

/// Nothing if the bundle has no such entry. A damaged one is a UserError too.
std::optional<Build> read_from_bundle(const std::string& folder, const EntryKey& key);
std::vector<Entry> list_bundle(const std::string& folder);

/// Makes an empty bundle, if `folder` is absent or empty.
void prepare_bundle(const std::string& folder);

/// To a prepared one. Threads and processes may add at once.
void add_to_bundle(const std::string& folder, const EntryKey& key, const Build& build,
                   const std::string& source_suffix);

}  // namespace tlt::jit
