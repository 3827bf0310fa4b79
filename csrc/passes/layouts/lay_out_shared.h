// Gives each shared tile the layout with the fewest bank conflicts. It tries row-major,
// column-major and a reader's own order of rows, each with every XOR swizzle, and counts the
// conflicts of the tile's copies.
//
//     shared t: ...  =>  shared t: ... layout {(offset 64 @64); (offset 64 @1) swizzle 8 64 8}
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `slice_gemms`. Ensures: every shared tile has a layout. The operands of asynchronous
/// gemms lie in panels.
void lay_out_shared(Kernel& kernel, Context& context);

/// The passes through the banks that one warp's access takes: one for each lane group, and one for
/// each conflict. Each lane moves `bytes` at its byte offset.
int bank_passes(const std::vector<int64_t>& offsets, int bytes, const LaneGroups& groups,
                int banks);

}  // namespace tlt
