// Rewrites a loop's body as straight code whose statements are a few machine instructions each:
//
//     for r in 0 .. 2 unrolled {                 f32_vectors[0] = s[0] * scale - shift[0]
//       s[r] = exp2(s[r] * scale - shift[0])     s[0] = exp2(f32_vectors[0])
//     }                                     =>   f32_vectors[1] = s[1] * scale - shift[0]
//     ..                                         s[1] = exp2(f32_vectors[1])
//
// A branch stays whole, but for its first loads. No arithmetic changes.
#pragma once

#include "backends/hip/order/work.h"

namespace tlt {

struct StraightCode {
  Block invariants;  ///< Lets that no step changes.
  Block body;
};

/// With `has_agprs`, each result of an MFMA that arithmetic uses gets a statement that copies it.
StraightCode straighten(const For& loop, Kernel& kernel, const Target& target, WorkCounter& counter,
                        bool has_agprs);

}  // namespace tlt
