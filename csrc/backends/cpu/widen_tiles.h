// A CPU computes on 32-bit lanes. A narrow value is widened once, as it is packed into a tile, and
// not each time that a gemm reads it.
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: no tile has a type of under 32 bits. What is stored to one that had is still rounded to
/// that type, so results do not change.
void widen_tiles(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
