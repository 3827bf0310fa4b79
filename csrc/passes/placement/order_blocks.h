// Flattens the grid, which lifts the limit of 65,535 on its later indices, and orders its tiles:
//
//     grid [x < 8, y < heads]  =>  grid [block < 8 * heads]
//                                    let x = block % 8
//                                    let y = block // 8
//
// Tiles that run together should share their operands in the L2 cache (`band`), and on one die if
// each has its own. Where tiles differ in work, as under a causal mask, the load is balanced.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Whether the kernel has ring buffers and no atomic adds. Persistent blocks run in lockstep, so
/// their atomic adds to one tile collide, which costs attention's backward 7% on an H100.
bool suits_persistence(const Kernel& kernel);

/// Ensures: the grid has one index, and the old ones are lets. A kernel that suits it becomes
/// persistent: each processor gets `occupancy` blocks, which loop over the tiles, so that the
/// producer loads the next tile while the consumers finish this one.
void order_blocks(Kernel& kernel, Context& context);

}  // namespace tlt
