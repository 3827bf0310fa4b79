// A load that is the same in every iteration of a parallel loop happens once, before it. A vendor's
// compiler cannot do this, since a GPU's guarded load is inline assembly.
//
//     parallel i < 64 {                        let slope = slopes[head]
//       s[i] = s[i] - slopes[head]      =>     parallel i < 64 {
//     }                                          s[i] = s[i] - slope
#pragma once

#include "passes/context.h"

namespace tlt {

/// Moves only the loads of tensors that the kernel never writes. Those are safe anywhere, since one
/// that is out of range gives zero.
void hoist_loads(Kernel& kernel, Context& context);

}  // namespace tlt
