// Tile sizes for GPUs whose matrix instructions take their operands from registers: AMD's CDNA.
#pragma once

#include "tuning/configure.h"

namespace tlt {

Tiling register_tiling(const GemmProblem& problem, const Target& target, int processors);
Tiling register_tiling(const AttentionProblem& problem, const Target& target, int processors);

}  // namespace tlt
