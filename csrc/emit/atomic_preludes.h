// The parts of the prelude that only kernels with rare atomics get.
#pragma once

#include <string>

#include "ir/program.h"

namespace tlt {

/// Those that the calls of a kernel at the thread level need.
std::string atomic_preludes(const Kernel& kernel);

}  // namespace tlt
