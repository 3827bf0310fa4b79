// Resolves layout conflicts by a round trip through shared memory:
//
//     gemm p, v -> total  =>  copy p -> p_exchange
//                             copy p_exchange -> p_converted
//                             gemm p_converted, v -> total
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `infer_layouts`.
/// Ensures: each statement finds its fragments in the layout that it needs, and an element's
/// replicas always agree. A reduction across warps has a scratch buffer.
void convert_layouts(Kernel& kernel, Context& context);

}  // namespace tlt
