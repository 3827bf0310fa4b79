// Turns fills and parallel loops into nests that the host compiler can vectorise:
//
//     parallel j < 64 {      =>  for j in 0 .. 64 vectorized {
//       if c { t[j] = 0.0 }        t[j] = select(c, 0.0, t[j])
//     }                          }
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles. Ensures: the innermost loop runs along their contiguous dimension.
void vectorize_loops(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
