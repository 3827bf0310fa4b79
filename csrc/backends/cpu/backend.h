// The CPU back end. A block is one task for one thread, so it needs no layout inference and no
// schedule. docs/cpu.md describes it.
#pragma once

#include "backends/pipeline.h"

namespace tlt {

KernelPlan compile_for_cpu(Pipeline& pipeline);

}  // namespace tlt
