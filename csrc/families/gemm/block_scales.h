// Calls of kernels/block_gemm.py, and its tiles.
#pragma once

#include "families/gemm/calls.h"

namespace tlt::jit {

/// One call's operands, with `kBlockScaleA` and `kBlockScaleB`. With `offs`, a and the result are
/// one matrix each, and the others have one for each run.
void launch_block_gemm(const Matrices& matrices, const TensorArgument& offs, bool is_relabelled,
                       Executor& executor);

}  // namespace tlt::jit
