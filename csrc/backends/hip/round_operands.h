#pragma once

#include "passes/context.h"

namespace tlt {

/// Without an instruction for it, rounding to the nearest even bfloat16 and keeping a NaN takes 4.5
/// instructions a value. With ties away from zero it takes 2.5.
/// Ensures: a loop rounds the cheaper way into a fragment whose values are only ever multiplied by
/// gemms, such as attention's weights. What a kernel stores is still rounded to even.
void round_operands(Kernel& kernel, Context& context);

}  // namespace tlt
