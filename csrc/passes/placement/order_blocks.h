// From a grid of up to three indices to one row of blocks, in an order that suits the hardware.
//
// One row has no limit of 65,535 on its second and third index. The order serves two ends: tiles
// that run together should share their operands in the L2 cache (`band`), and where tiles differ in
// length, as under a causal mask, no processor should be left with only long ones. Where each
// die has a cache of its own, neighbouring tiles also go to the same die.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Whether the kernel has ring buffers and no atomic adds.
bool suits_persistence(const Kernel& kernel);

/// Ensures: the grid has one index, and the old ones are lets.
/// A kernel that suits it becomes persistent: each processor gets `occupancy` blocks, each of
/// which loops over its tiles, so that the producer loads the next tile while the consumers finish
/// this one.
void order_blocks(Kernel& kernel, Context& context);

}  // namespace tlt
