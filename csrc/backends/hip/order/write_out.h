// Turns a placement back into statements: a prologue, the loop and an epilogue.
//
//     early ones of step 0
//     those that are not late of step 0, with the early ones of step 1     if a late one cannot
//     idle for step in 1 .. n { the early, the others and the late, in their gaps } late ones of
//     step n - 1
#pragma once

#include "backends/hip/order/placement.h"

namespace tlt {

Block write_out(const For& loop, const Block& invariants, const StepGraph& graph,
                const Placement& placement, Kernel& kernel);

}  // namespace tlt
