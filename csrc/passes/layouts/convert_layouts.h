#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `infer_layouts`.
/// Ensures: each statement finds its fragments in the layout that it needs. Where one lay
/// otherwise, the statement works on a converted copy, and the report says so. The replicas
/// of a fragment's element always agree. A reduction whose
/// dimension spans warps has a scratch buffer.
void convert_layouts(Kernel& kernel, Context& context);

}  // namespace tlt
