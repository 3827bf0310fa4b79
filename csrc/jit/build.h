// The whole way from a tile program to machine code: our compiler, then the vendor's.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "backends/compile.h"
#include "jit/device.h"
#include "runtime/launcher.h"
#include "runtime/resources.h"
#include "runtime/toolchain.h"

namespace tlt::jit {

/// A program, compiled for one shape class and any card of one target.
struct Build {
  ProgramPlan plan;                       ///< Its report ends with each kernel's resources.
  std::vector<runtime::Binary> binaries;  ///< One for each kernel.
};

/// The compiler that the device's kernels need. Throws a UserError if it is missing.
runtime::Toolchain toolchain_for(const Device& device);

/// Always compiles: the caches are in jit/find_build.h.
Build build_program(std::string_view ir, const Specialization& specialization, const Device& device,
                    const runtime::Toolchain& toolchain, const PassObserver& observer = {});

/// Only a real GPU's binary has any. Shared memory includes what the launch requests.
std::optional<runtime::Resources> resources_of(const KernelPlan& kernel,
                                               const runtime::Binary& binary, const Device& device);

/// The most that any of its kernels has, in bytes a thread.
int64_t scratch_of(const Build& build, const Device& device);

/// `kernel` and `binary` must outlive the launcher.
runtime::Launcher load_kernel(const KernelPlan& kernel, const runtime::Binary& binary,
                              const Device& device);

}  // namespace tlt::jit
