// An author may give a buffer or a parallel loop its layout, without knowing the target.
#pragma once

#include "passes/context.h"

namespace tlt {

/// A lane digit may run past the target's lanes: it then numbers the block's threads.
/// Ensures: each given layout puts every element in a place of its own that the block has. The
/// report names those that do not, which are left to inference. A CPU keeps none.
void accept_layouts(Kernel& kernel, Context& context);

}  // namespace tlt
