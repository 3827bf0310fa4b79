// Turns a placement back into statements: a prologue, the loop and an epilogue.
//
//     step 0's early operations
//     step 0 without its late ones, with step 1's early ones
//     for step in 1 .. n { the early, the others and the late, in their gaps }
//     step n - 1's late operations
//
// If every late operation can idle, the second line goes, and the loop starts at step 0.
#pragma once

#include "backends/hip/order/placement.h"

namespace tlt {

Block write_out(const For& loop, const Block& invariants, const StepGraph& graph,
                const Placement& placement, const Limits& limits, Kernel& kernel);

}  // namespace tlt
