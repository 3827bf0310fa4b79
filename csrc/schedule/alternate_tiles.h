// Double-buffers a tile through which a loop's warps exchange a fragment. That saves the barrier
// before its write, so warps can drift apart and overlap their gemms with their arithmetic:
//
//     shared tile: bfloat16[64, 64]  =>  shared tile: bfloat16[64, 64] alternates
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: while shared memory lasts, a tile `alternates` if one copy in a loop writes all of it,
/// and all its readers follow in that loop's body. The next step's barrier between write and reads
/// then also keeps this step's reads ahead of the next write to their slot.
void alternate_tiles(Kernel& kernel, Context& context);

}  // namespace tlt
