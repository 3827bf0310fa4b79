// Text files that the build copies into the library.
#pragma once

#include <string_view>

namespace tlt {

/// A file from any `prelude/` folder, by its path under `csrc/`, such as "emit/prelude/types.h".
std::string_view embedded_prelude(std::string_view path);

}  // namespace tlt
