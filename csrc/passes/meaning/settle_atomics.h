#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: an atomic add goes to a tensor or, element by element, to a GPU's shared tile. Where
/// only one thread can reach its target, it is a plain addition. Outside parallel loops one thread
/// adds for the block, and all threads learn what it found.
void settle_atomics(Kernel& kernel, Context& context);

}  // namespace tlt
