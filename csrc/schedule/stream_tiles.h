// Where threads can copy without waiting, a pipelined loop's tiles skip the registers:
//
//     for step pipelined 3 {                 for step pipelined 3 {
//       copy a[..] -> a_staged                 copy a[..] -> a_tile via a_staged    2 steps early
//       copy a_staged -> a_tile        =>      wait for this step's copies; barrier
//       gemm a_tile, ...                       acquire a_tile
//     }                                        gemm a_tile, ...
//                                            }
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
