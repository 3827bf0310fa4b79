#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles.
/// Ensures: each fill and parallel loop is a nest of serial loops that the host compiler can
/// vectorise. The innermost runs along the tiles, and a conditional store to a tile is a select.
void vectorize_loops(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
