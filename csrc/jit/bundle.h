// Builds made ahead of time, which a server only reads. Their keys leave out the vendor's compiler,
// so the server needs none.
//
//   manifest           "tilelang_torch bundle" and "format 1", a line each
//   kernels-<digest>/  the entries (jit/entries.h) of the compiler with that source digest
//
// A release reads and writes only its own folder, and never rewrites the manifest. So several can
// share a bundle, and none runs another's code. Every later format starts its manifest likewise.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jit/entries.h"

namespace tlt::jit {

/// $TILELANG_TORCH_BUNDLE.
std::optional<std::string> configured_bundle();

// Each of these throws a UserError unless `folder` is a bundle that only this user and root can
// change. The first two also throw if this compiler has no folder there.

/// Nothing if the bundle has no such entry. A damaged one is a UserError too.
std::optional<Build> read_from_bundle(const std::string& folder, const EntryKey& key);
std::vector<Entry> list_bundle(const std::string& folder);

/// Makes a bundle if `folder` is absent or empty, and this compiler's folder in it.
void prepare_bundle(const std::string& folder);

/// To a prepared one. Threads and processes may add at once.
void add_to_bundle(const std::string& folder, const EntryKey& key, const Build& build,
                   const std::string& source_suffix);

}  // namespace tlt::jit
