// Loops that make 16-bit floats from the bits of integers, as for quantised weights.
#pragma once

#include "ir/program.h"
#include "target/target.h"

namespace tlt {

/// If the target can run such a loop two elements at a time: what it sets each element of its one
/// fragment to, with its lets written out. Otherwise nothing. Requires: the loop has a layout.
Expr unpacked_value(const Parallel& loop, const Kernel& kernel, const Target& target);

}  // namespace tlt
