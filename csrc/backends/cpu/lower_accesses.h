#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: only lets, stores, branches, serial loops, calls and barriers remain.
/// Ensures: the thread level. Accesses have one index, and those to global tensors check their
/// bounds. Barriers are gone, since one thread runs the block. Fragments, and locals too large for
/// the stack, are shared tiles, and each of those has an offset in the workspace.
void lower_accesses(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
