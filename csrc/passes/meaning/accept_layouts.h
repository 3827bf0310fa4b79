// Checks the layouts that an author gave. They number threads, not knowing the size of a warp:
//
//     layout {(lane 128 @1)}  =>  layout {(lane 32 @1) (warp 4 @1)}
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: each given layout puts every element in a place of its own that the block has. The
/// report names those that do not, which are left to inference. A CPU keeps none.
void accept_layouts(Kernel& kernel, Context& context);

}  // namespace tlt
