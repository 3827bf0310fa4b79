// Fixes a program's constants, and folds what they decide. With `block = 64` and `causal = false`:
//
//     if causal { ... }
//     parallel i < block { ... }       =>      parallel i < 64 { ... }
#pragma once

#include "ir/program.h"
#include "support/specialization.h"

namespace tlt {

/// Substitutes the constants, records what the tensor classes promise, and folds.
/// Ensures: no `const` remains, nor a branch or a kernel that one switches off. Every expression
/// has a type, and stored values have their buffer's. Regions have lost the extents of 1 that kept
/// their shapes from matching.
Program bind(const Program& program, const Specialization& specialization);

}  // namespace tlt
