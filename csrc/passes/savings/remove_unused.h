#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: every let and every buffer is used, and no branch or loop is empty or has a condition
/// that is known. Works at both levels.
void remove_unused(Kernel& kernel, Context& context);

}  // namespace tlt
