// Outside a parallel loop every thread wants the same element of a fragment, so that element must
// be in shared memory.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Where a fixed element of a large fragment is read, a loop first copies it to a shared tile.
void share_fixed_elements(Block& block, Kernel& kernel);

/// Moves to shared memory each fragment that has an element used. Returns whether any moved.
bool share_scalar_fragments(const Block& block, Kernel& kernel, Context& context);

/// Has a statement use a shared copy of a whole fragment, and adds the copies there and back.
void spill(Stmt& stmt, const std::string& fragment, Kernel& kernel, Block& before, Block& after);

}  // namespace tlt
