// TileLang's users pass a result through a shared tile to make its stores wide. `stage_stores` does
// that with no barrier and far less memory, so the tile goes:
//
//     copy total -> out_tile    =>  copy total -> out[..]
//     copy out_tile -> out[..]
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: no shared tile of a tensor's type serves only to carry an accumulator there.
void forward_stores(Kernel& kernel, Context& context);

}  // namespace tlt
