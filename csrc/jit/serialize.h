// A build as bytes. A key names the compiler that wrote it, so only that one reads past the key.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "jit/build.h"

namespace tlt::jit {

/// Detects accidents, not forgeries. It is the same in every process and on every machine with one
/// standard library. Under another, an entry has another name, so it is missed and never misread.
inline uint64_t checksum(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

std::string serialize(const std::string& key, const Build& build);

/// Gives nothing if the bytes are damaged, or were written under another key.
std::optional<Build> deserialize(const std::string& key, std::string_view bytes);

}  // namespace tlt::jit
