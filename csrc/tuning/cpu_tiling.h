// Tile sizes for the CPU. They come from short lists, so that few kernels are compiled.
#pragma once

#include "tuning/configure.h"

namespace tlt {

Tiling cpu_tiling(const GemmProblem& problem, const Target& target, int processors);
Tiling cpu_tiling(const AttentionProblem& problem, const Target& target, int processors);

}  // namespace tlt
