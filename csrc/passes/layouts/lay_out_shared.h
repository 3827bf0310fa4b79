// Shared tiles get the layout that costs the fewest passes through the banks. The candidates are
// each order of the dimensions, the rows in the order in which a reader's lanes take them, and
// each XOR swizzle. They are scored by playing the tile's copies against the target's lane groups.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `slice_gemms`. Ensures: every shared tile has a layout. The operands of asynchronous
/// gemms lie in panels.
void lay_out_shared(Kernel& kernel, Context& context);

/// The passes that one warp's access takes: one for each lane group, and one for each conflict.
/// Each lane moves `bytes` at its byte offset.
int bank_passes(const std::vector<int64_t>& offsets, int bytes, const LaneGroups& groups,
                int banks);

}  // namespace tlt
