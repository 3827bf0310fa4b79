#pragma once

#include "passes/context.h"

namespace tlt {

/// Without a copy engine, data moves from memory to memory through registers.
/// Ensures: every copy has a fragment on one side, or fills a ring buffer. A small tile passes
/// through in one piece, so that the scheduler can fetch it early; a large one in a loop.
void stage_copies(Kernel& kernel, Context& context);

}  // namespace tlt
