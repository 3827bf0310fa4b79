// A loop over part of a fragment can run over all of it and skip the rest. Each iteration then
// finds its element in its own thread's registers:
//
//     parallel i < 8 { f[i + 16] = x[i] }
//  => parallel e < 64 { if 16 <= e && e < 24 { f[e] = x[e - 16] } }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Returns the form of a parallel loop that uses the fewest bytes of fragments irregularly: the
/// loop itself, or one widened to a fragment. A loop whose layout is given stays as it is.
Stmt widen_loop(Stmt stmt, Kernel& kernel, Context& context);

}  // namespace tlt
