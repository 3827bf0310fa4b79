// How many registers a kernel's threads need, from the fragments that are live together.
#pragma once

#include "ir/program.h"

namespace tlt {

/// An estimate for one thread, with an allowance for addresses and temporaries. A fragment that has
/// no layout yet counts as spread evenly.
int64_t needed_registers(const Kernel& kernel);

}  // namespace tlt
