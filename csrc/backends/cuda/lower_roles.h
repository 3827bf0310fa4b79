#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `insert_awaits`.
/// Ensures: the kernel is at the thread level. Its producer, if it had one, is one more warpgroup,
/// which gives its registers to the consumers.
void lower_roles(Kernel& kernel, Context& context);

}  // namespace tlt
