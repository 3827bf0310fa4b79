// Without an instruction for it, rounding to the nearest even bfloat16 and keeping a NaN takes 4.5
// instructions a value. With ties away from zero it takes 2.5:
//
//     p[i, j] = cast(s[i, j], bfloat16)  =>  p[i, j] = $to_bf16_operand(s[i, j])
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: a loop rounds so into a fragment that only feeds gemms, such as attention's weights.
/// What a kernel stores is still rounded to even.
void round_operands(Kernel& kernel, Context& context);

}  // namespace tlt
