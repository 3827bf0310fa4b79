// Without TMA, data moves from memory to memory through registers:
//
//     copy k[..] -> k_tile  =>  copy k[..] -> k_tile_staged
//                               copy k_tile_staged -> k_tile
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: every copy has a fragment on one side, or fills a ring buffer. A small tile passes
/// through in one piece, so that the scheduler can prefetch it; a large one in a loop.
void stage_copies(Kernel& kernel, Context& context);

}  // namespace tlt
