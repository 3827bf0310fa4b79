#pragma once

#include "passes/context.h"

namespace tlt {

/// Gives each part of a shared tile that gemms use only in fixed parts a tile of its own, which TMA
/// can fill and which can take the layout that its gemms need:
///
///     copy x[0 +: 64, 0 +: 576] -> q       =>   copy x[0 +: 64, 0 +: 512] -> q_part
///     gemm q[0 +: 64, 0 +: 512], k -> s         copy x[0 +: 64, 512 +: 64] -> q_part_2
///     gemm q[0 +: 64, 512 +: 64], r -> s        gemm q_part, k -> s
///                                               gemm q_part_2, r -> s
///
/// A tile whose width is a power of two stays whole, since its parts are boxes of its panels.
void split_tiles(Kernel& kernel, Context& context);

}  // namespace tlt
