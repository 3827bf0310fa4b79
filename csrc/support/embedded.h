// Text files that the build copies into the library.
#pragma once

#include <string_view>

namespace tlt {

/// A file from any `prelude/` folder, by its path under `csrc/`, such as "emit/prelude/types.h".
std::string_view embedded_prelude(std::string_view path);

/// The tile IR of a program in `kernels/`, by the program's name and ".tile", such as "gemm.tile".
std::string_view embedded_program(std::string_view path);

}  // namespace tlt
