// An author may slice a fragment, reduce a shared tile or index registers at random. The passes
// that follow see a few plain forms, and all else goes through shared memory.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures:
/// - No fill remains, nor a copy between fragments: they are parallel loops.
/// - A fragment is used whole by a tile operation, or regularly by a parallel loop.
/// - A reduction works on fragments, and a gemm accumulates in a float32 fragment.
/// - No tile operation touches a local buffer.
void regularize(Kernel& kernel, Context& context);

/// `target = source`, element by element, as a parallel loop.
Stmt elementwise_copy(Kernel& kernel, const Region& source, const Region& target);

}  // namespace tlt
