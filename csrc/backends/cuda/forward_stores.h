// TileLang's users pass a result through a shared tile, so that its stores are wide:
//
//     copy total -> out_tile           =>      copy total -> out[..]
//     copy out_tile -> out[..]
//
// `stage_stores` does that job with no barrier, and in a fraction of the memory.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: no shared tile of a tensor's type serves only to carry an accumulator there.
void forward_stores(Kernel& kernel, Context& context);

}  // namespace tlt
