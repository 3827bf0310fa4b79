// Keeps a loop-invariant left operand, such as attention's queries, in registers, which saves
// reading shared memory in every step. With TMA it still arrives in its tile, and is copied out.
//
//     shared q_tile: bfloat16[256, 128]  =>  fragment q_tile: bfloat16[256, 128]
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: a tile that is loaded once, and is then a in a loop's gemms, is so held if it is small.
void hold_operands(Kernel& kernel, Context& context);

}  // namespace tlt
