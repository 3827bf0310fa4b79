#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// A float sum's error grows with the number of terms that are added one after another. The
/// micro-kernels sum each gemm apart from its result, and this does the same for runs of gemms.
///
/// Requires: oriented tiles.
/// Ensures: where a long loop only adds products to a tile, it moves that tile into a second sum
/// every few steps, and brings the second sum back at its end. A short loop never touches it.
void sum_in_blocks(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
