// Outside parallel loops, one thread does an atomic add for the block and broadcasts its result:
//
//     n[0] += 1 returning old  =>  parallel e < 1 {
//                                    n[0] += 1 returning found
//                                    old_cell[0] = found[0]
//                                  }
//                                  old[0] = old_cell[0]
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: an atomic add goes to a tensor or, element by element, to a GPU's shared tile. Where
/// only one thread can reach its target, it is a plain addition.
void settle_atomics(Kernel& kernel, Context& context);

}  // namespace tlt
