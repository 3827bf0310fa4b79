// Stores an accumulator by TMA, through a small staging buffer in shared memory:
//
//     copy total -> out[..]  =>  copy total -> out[..] via outgoing
//
// A warp holds 16 whole rows at a time. It writes a panel of them (up to 128 bytes wide) to its own
// part of the buffer, and its first lane starts a TMA store. That needs no block barrier, writes
// whole cache lines, and finishes in the background. Where TMA cannot write the tensor, the lanes
// read the panel back and store it coalesced.
#pragma once

#include "lowering/threads.h"

namespace tlt {

/// Requires: `lay_out_shared`.
/// Ensures: a copy or atomic add from an accumulator to a tensor's rows has a staging
/// buffer, while shared memory lasts.
void stage_stores(Kernel& kernel, Context& context);

Block lower_staged_store(const Copy& copy, Threads& threads);

}  // namespace tlt
