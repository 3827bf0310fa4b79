// Numbers the blocks as tasks:
//
//     grid [x < 8, y < n]  =>  grid [task < 8 * n]
//                                let x = task % 8
//                                let y = task // 8
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: the grid has one index, an int64.
void flatten_grid(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
