// A wave issues in order, so a burst of memory instructions leaves its matrix core idle. Those that
// feed the next gemm slice are therefore spread among this slice's MFMAs:
//
//     mfma mfma mfma mfma read read  =>  read mfma read mfma mfma mfma
//
// The statements stay where they are. Calls of `$schedule_group` ask LLVM's scheduler for that
// order, and it keeps every dependence, so no result can change.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: the thread level. Ensures: each loop with matrix instructions has those hints.
void interleave(Kernel& kernel, Context& context);

}  // namespace tlt
