// A serial loop over a fragment's rows would take each row through shared memory. Where its steps
// are independent, it joins the parallel loop inside it:
//
//     for i in 0 .. 8 { parallel j < 512 { f[i, j] = x[i, j] } }
//  => parallel i < 8, j < 512 { f[i, j] = x[i, j] }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Any other statement stays as it is.
Stmt join_loops(Stmt stmt, const Kernel& kernel, Context& context);

}  // namespace tlt
