#pragma once

#include "passes/context.h"

namespace tlt {

/// Derives barriers from effects. One goes before a statement that touches memory which another
/// thread may have written since the last barrier, or that writes memory which one may have read.
/// None goes inside a branch that only some warps take.
/// Requires: `plan_shared`, since tiles that share bytes conflict too. Ring buffers need none.
void insert_barriers(Kernel& kernel, Context& context);

}  // namespace tlt
