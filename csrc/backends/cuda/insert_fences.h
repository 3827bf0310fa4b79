#pragma once

#include "passes/context.h"

namespace tlt {

/// wgmma reads shared memory by a path of its own, which a barrier alone does not order.
/// Ensures: each thread fences after its stores to a tile that an asynchronous gemm reads.
void insert_fences(Kernel& kernel, Context& context);

}  // namespace tlt
