// Layout inference: which thread holds each element of each fragment.
//
//     gemm q, k -> scores          1. seeds scores, with the warps split along its rows
//     reduce max scores -> top     2. top is scores without the columns
//     parallel: p = scores - top   3. the loop runs as scores lies, and p follows the loop
//     gemm p, v -> total           4. takes the plan in which p already fits, and seeds total
//
// A seed fixes a layout outright. By priority: annotations, the innermost gemms, other gemms, and
// coalesced access for the largest tile left. After each seed, layouts propagate to a fixed point.
// They flow only to tiles of the same or fewer dimensions, so no search is needed.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `regularize`.
/// Ensures: every gemm has a plan, and every fragment and parallel loop a layout. They may still
/// disagree: see `convert_layouts`.
void infer_layouts(Kernel& kernel, Context& context);

/// The layout that a reduction leaves in its result.
Layout reduced_layout(const Reduce& reduce, const Kernel& kernel);

}  // namespace tlt
