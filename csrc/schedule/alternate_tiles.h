// A tile through which a loop's warps exchange a fragment costs two barriers a step. With two slots
// it costs one, and warps may drift apart by most of a step, so that their gemms and their
// arithmetic overlap:
//
//     barrier                          no warp still reads the last step's tile
//     copy fragment -> tile            copy fragment -> tile[step % 2]
//     barrier                    =>    barrier
//     gemm tile, b -> c                gemm tile[step % 2], b -> c
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: while shared memory lasts, a tile `alternates` if one copy in a loop writes all of it,
/// and all its readers follow in that loop's body. The barrier between them then also parts this
/// step's reads from the write of the step after next.
void alternate_tiles(Kernel& kernel, Context& context);

}  // namespace tlt
