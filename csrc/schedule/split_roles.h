#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: the copies that fill rings, with the control flow and the lets around them, are the
/// kernel's producer. In the body an acquire stands where each copy stood. Both roles meet the
/// rings in the same order, so they cannot deadlock.
void split_roles(Kernel& kernel, Context& context);

}  // namespace tlt
