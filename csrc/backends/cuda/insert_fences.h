// TMA and wgmma reach shared memory by another path than threads do: the "async proxy". A barrier
// orders neither against the other, so a thread first fences its own loads and stores.
//
//     copy weights -> tile                 copy weights -> tile
//     barrier                              call $fence_async()       or wgmma may read old bytes
//     gemm tile, v -> total        =>      barrier
//     copy ring -> values                  gemm tile, v -> total
//     release ring                         copy ring -> values
//                                          call $fence_async()       or TMA may refill it too soon
//                                          release ring
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `insert_barriers` and `split_roles`.
/// Ensures: a fence follows each thread's stores to an operand of an asynchronous gemm, and its
/// loads from a ring, before it lets others go on.
void insert_fences(Kernel& kernel, Context& context);

}  // namespace tlt
