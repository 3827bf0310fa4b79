// TMA and wgmma reach shared memory through the "async proxy". A barrier does not order them
// against a thread's own loads and stores, so the thread fences those first:
//
//       copy weights -> tile
//     + call $fence_async()     or the wgmma after the barrier may read old bytes
//       barrier
//       copy ring -> values
//     + call $fence_async()     or TMA may refill the slot too soon
//       release ring
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `insert_barriers` and `split_roles`.
/// Ensures: a fence follows each thread's stores to an operand of an asynchronous gemm, and its
/// loads from a ring, before it lets others go on.
void insert_fences(Kernel& kernel, Context& context);

}  // namespace tlt
