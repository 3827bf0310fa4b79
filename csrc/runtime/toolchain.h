// The compilers that turn generated source into machine code. None of them needs a GPU.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace tlt::runtime {

struct Binary {
  std::string code;  ///< A cubin, an AMD code object or a shared library.
  std::string log;   ///< What the compiler printed.
};

/// A compiler with its options. Finding one runs nothing, so that a disk hit stays cheap.
struct Toolchain {
  std::string name;           ///< Such as "NVRTC 13.0".
  std::string identity;       ///< Differs wherever the same source could give other code.
  std::string source_suffix;  ///< Such as ".cu".
  std::string binary_suffix;  ///< Such as ".cubin".
  /// Thread-safe. Throws a UserError with the log if the source does not compile.
  std::function<Binary(const std::string& source)> compile;
};

// Each of these throws a UserError that says what to install if it finds no compiler.

/// NVRTC, for an architecture such as "sm_90a".
Toolchain cuda_toolchain(const std::string& architecture);

/// hipRTC, or clang where there is none, for an architecture such as "gfx942".
/// TILELANG_TORCH_HIP_COMPILER, "hiprtc" or "clang", insists on one.
Toolchain hip_toolchain(const std::string& architecture);

/// The host's C++ compiler. `flags` are all that it gets, besides the input and the output.
Toolchain host_toolchain(const std::vector<std::string>& flags);

}  // namespace tlt::runtime
