// Puts a barrier wherever two threads' accesses to memory could race, and one of them writes:
//
//     copy f -> tile  =>  copy f -> tile
//     copy tile -> g      barrier
//                         copy tile -> g
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `plan_shared`, since tiles that share bytes conflict too. Ring buffers need none.
/// Ensures: no barrier is inside a branch that only some warps take.
void insert_barriers(Kernel& kernel, Context& context);

}  // namespace tlt
