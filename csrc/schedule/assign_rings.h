// Chooses the copies that a producer warp will do by TMA. Each one's tile becomes a ring buffer,
// whose slots the producer fills and the consumers acquire and release, all in the same order:
//
//     shared k_tile: ...    =>  shared k_tile: ... layout {..} ring 2
//     copy k[..] -> k_tile      copy k[..] -> k_tile
//     gemm q, k_tile -> s       gemm q, k_tile -> s
//                               release k_tile
#pragma once

#include <string>

#include "passes/context.h"

namespace tlt {

/// A copy qualifies if the copy engine can read its source, nothing else writes its tile, every
/// reader follows it in its own block, and the producer can work out by itself when it runs.
/// So do copies that fill a tile together, in order and in equal pieces of its rows.
/// Requires: `regularize`.
/// Ensures: such a tile has a panel layout and a depth. Its copy stands just before its first
/// reader, and a release just after its last. The report says why other copies were declined.
void assign_rings(Kernel& kernel, Context& context);

/// Turns `ring 1` into `ring 2` while shared memory lasts, so that a persistent block loads its
/// next tile's operand early. Run it once everything else has its memory.
void deepen_rings(Kernel& kernel, Context& context);

/// Why the copy engine cannot address a region of a global tensor, or nothing if it can.
std::string tensor_map_objection(const Buffer& tensor, const Region& region);

}  // namespace tlt
