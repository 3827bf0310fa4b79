// A wave issues in order, so a burst of memory instructions leaves its matrix core idle. Each gemm
// slice therefore hides the memory instructions that follow it, which serve the next slice:
//
//     mfma x 8                      read mfma mfma read mfma mfma mfma mfma mfma mfma
//     read x 2             =>
//     mfma x 8                      mfma x 8
//
// The statements stay where they are. Hints after them ask LLVM's scheduler for that order, and it
// keeps every dependence, so no result can change.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: the thread level. Ensures: each loop with matrix instructions has those hints.
void interleave(Kernel& kernel, Context& context);

}  // namespace tlt
