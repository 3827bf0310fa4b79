// What the model of a compute unit makes of a placement.
#pragma once

#include "backends/hip/order/placement.h"

namespace tlt {

/// It counts the waits that LLVM will add.
LoopPrice price(const StepGraph& graph, const Placement& placement, const Limits& limits,
                const UnitTimings& timings);

}  // namespace tlt
