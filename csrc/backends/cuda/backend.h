// The back end for NVIDIA. On Hopper it uses wgmma, TMA and a producer warp where they fit.
#pragma once

#include "backends/pipeline.h"

namespace tlt {

KernelPlan compile_for_cuda(Pipeline& pipeline);

}  // namespace tlt
