// Turns a pipelined loop's loads into cp.async, which skips the registers:
//
//     copy a[..] -> a_staged   =>  copy a[..] -> a_tile via a_staged
//     copy a_staged -> a_tile      call $copy_async_wait<1>()
//     gemm a_tile, b -> c          barrier
//                                  acquire a_tile
//                                  gemm a_tile, b -> c
//
// The tile has a slot for each step in flight. The one barrier both publishes this step's slots and
// frees the last one's, so `copy_ahead` puts the next copies just after it.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `lay_out_shared`.
/// Ensures: such a tile is `ahead`, as far as shared memory lasts. The report says why others are
/// not.
void stream_tiles(Kernel& kernel, Context& context);

}  // namespace tlt
