// Files that hold code which we run. Only this user and root may be able to change them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace tlt::runtime {

/// Throws a UserError, with the remedy, if `path` is another user's or others can write it.
/// A path that cannot be opened passes: nothing can be read from it.
void require_trusted(const std::filesystem::path& path);

/// The file at `relative` under `folder`, or nothing if it cannot be read. Throws as above for
/// `folder`, the file, and each folder between them. What is checked is what was opened, so whoever
/// can rename the folders above `folder` gains nothing.
std::optional<std::string> read_trusted_file(const std::filesystem::path& folder,
                                             const std::filesystem::path& relative);

/// Whether no other user can replace what we create in `folder`, or any folder above it.
/// That matters where another program, such as a compiler, finds our files by their paths.
bool is_safe_parent(const std::filesystem::path& folder);

}  // namespace tlt::runtime
