#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: every shared tile has an offset. Tiles whose lives do not overlap may share bytes.
/// Those that a copy engine touches live for the whole kernel.
/// Throws a UserError, which lists the tiles, if they do not fit the target.
void plan_shared(Kernel& kernel, Context& context);

/// Where the last planned tile ends.
int64_t planned_shared_bytes(const Kernel& kernel);

/// What is sure to remain, even if no two tiles share bytes.
int64_t spare_shared_bytes(const Kernel& kernel, const Context& context);

}  // namespace tlt
