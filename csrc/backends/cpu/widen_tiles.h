// A CPU computes on 32-bit lanes, so a narrow value is widened once, as it is packed into a tile:
//
//     shared p: bfloat16[64]       =>  shared p: float32[64]
//     p[i] = cast(s[i], bfloat16)      p[i] = cast(cast(s[i], bfloat16), float32)
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: no tile has a type of under 32 bits, and no result changes.
void widen_tiles(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
