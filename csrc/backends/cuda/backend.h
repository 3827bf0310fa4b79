// The back end for NVIDIA's Hopper: wgmma, TMA and a producer warp.
// What those cannot take goes through mma.sync and ordinary loads.
#pragma once

#include "backends/pipeline.h"

namespace tlt {

KernelPlan compile_for_cuda(Pipeline& pipeline);

}  // namespace tlt
