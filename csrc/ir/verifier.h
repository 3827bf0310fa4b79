// What makes a bound kernel well formed, at each level.
#pragma once

#include "ir/program.h"

namespace tlt {

enum class Level : uint8_t {
  Tile,    ///< Buffers have their own rank, and tile operations have matching shapes and types.
  Thread,  ///< No tile operation or fragment remains, and every access has one index.
};

/// Throws a UserError that names the author's line, the value and the remedy.
void verify(const Kernel& kernel, Level level);

}  // namespace tlt
