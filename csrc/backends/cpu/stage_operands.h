#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Ensures: the operands of a gemm are whole two-dimensional tiles, and c is neither a nor b.
/// c is a float32 or an int32, and a and b have that type once they are widened.
void stage_operands(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
