// Dead-code elimination, at either level:
//
//     let unused = n + 1    =>  x[0] = 1
//     if true { x[0] = 1 }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: every let and buffer is used, no branch or loop is empty, and no branch is constant.
void remove_unused(Kernel& kernel, Context& context);

}  // namespace tlt
