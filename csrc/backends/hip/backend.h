// The back end for AMD's CDNA cards: MFMA, swizzled LDS, and prefetch through registers.
#pragma once

#include "backends/pipeline.h"

namespace tlt {

KernelPlan compile_for_hip(Pipeline& pipeline);

}  // namespace tlt
