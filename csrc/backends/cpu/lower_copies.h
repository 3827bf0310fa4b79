// Clips each copy to its tensors, and calls the fastest routine that its strides allow:
//
//     copy k[row +: 64, 0 +: 64] -> t  =>  if rows - row < 64 { fill t, 0.0 }
//                                          if row < rows { call $copy_rows(&t[0], ..) }
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles. Ensures: no copy remains. An atomic one is a parallel loop.
void lower_copies(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
