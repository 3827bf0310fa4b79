// The passes that give tiles their memory and blocks their order.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Allocates shared memory by live ranges. Here `a` is dead before `b` is written:
///
///     shared a: float32[256]  =>  shared a: float32[256] offset 0
///     shared b: float32[128]      shared b: float32[128] offset 0
///
/// Ensures: every shared tile has an offset. One with several slots, or that TMA touches, shares no
/// bytes. Throws a UserError, which lists the tiles, if they do not fit the target.
void plan_shared(Kernel& kernel, Context& context);

int64_t planned_shared_bytes(const Kernel& kernel);

/// The bytes that stay free even if no two tiles share any.
int64_t spare_shared_bytes(const Kernel& kernel, const Context& context);

/// Flattens the grid, which lifts the limit of 65,535 on its later indices, and orders its tiles:
///
///     grid [x < 8, y < heads]  =>  grid [block < 8 * heads]
///                                    let x = block % 8
///                                    let y = block // 8
///
/// Tiles that run together should share their operands in the L2 cache (`band`), and on one die if
/// each has its own. Where tiles differ in work, as under a causal mask, the load is balanced.
/// Ensures: the grid has one index, and the old ones are lets. A kernel that suits it becomes
/// persistent: each processor gets `occupancy` blocks, which loop over the tiles, so that the
/// producer loads the next tile while the consumers finish this one.
void order_blocks(Kernel& kernel, Context& context);

/// The grid's blocks for each processor, rounded up. A dynamic grid is taken to be large.
int64_t waves_of(const Kernel& kernel, const Target& target);

/// A copy with a ticket waits for other blocks, which must have started by then. So of two blocks
/// that differ in one index, the lower starts first. Its neighbour starts some blocks later, and
/// then need not wait.
bool takes_tickets(const Kernel& kernel);

/// Whether the kernel has ring buffers and no atomic adds. Persistent blocks run in lockstep, so
/// their atomic adds to one tile collide, which costs attention's backward 7% on an H100.
bool suits_persistence(const Kernel& kernel);

}  // namespace tlt
