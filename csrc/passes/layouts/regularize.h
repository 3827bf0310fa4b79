// Canonicalisation. An author may slice a fragment, reduce a shared tile or index registers at
// random. Later passes see a few plain forms, and all else goes through shared memory.
//
//     fill f, 0.0                   =>  parallel e < 64 { f[e] = 0.0 }
//     reduce sum tile -> g along 1      copy tile -> tile_held
//                                       reduce sum tile_held -> g along 1
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures:
/// - No fill remains, nor a copy between fragments: they are parallel loops.
/// - A fragment is used whole by a tile operation, or regularly (accesses.h) by a parallel loop.
/// - A reduction works on fragments, and a gemm accumulates in a 32-bit fragment of its own.
/// - Matrix instructions can run each gemm that remains.
/// - The threads are whole warps.
/// - No tile operation touches a local buffer.
/// - An unrolled loop that only loads a shared tile, a piece at a time, is written out.
void regularize(Kernel& kernel, Context& context);

}  // namespace tlt
