// Results leave through TMA, each warp by itself.
//
// A warp holds whole runs of 16 rows of an accumulator. It writes one panel of them to a staging
// area of its own, and its first lane hands that to TMA. No barrier is needed, the stores are
// full rows of the cache, and they finish while the warp goes on to its next tile.
// Where TMA cannot write the tensor, the warp's lanes store the staged rows themselves.
#pragma once

#include "lowering/threads.h"

namespace tlt {

/// Requires: `lay_out_shared`.
/// Ensures: a copy or atomic add from an accumulator to a tensor's rows has a staging
/// buffer, while shared memory lasts.
void stage_stores(Kernel& kernel, Context& context);

Block lower_staged_store(const Copy& copy, Threads& threads);

}  // namespace tlt
