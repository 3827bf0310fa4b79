// A running sum needs its threads to meet only once, after its loop:
//
//     fill total, 0                               fill total, 0
//     for step {                                  for step {
//       total[i] = total[i] * factor[i]     =>      total[i] = total[i] * factor[i]
//       reduce sum x -> total accumulate            reduce sum x -> total accumulate within
//     }                                           }
//                                                 reduce sum x -> total across
//
// Until then each thread holds its own share. That is sound while the shares start at zero and are
// only added to one another or scaled.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `convert_layouts`.
void defer_sums(Kernel& kernel, Context& context);

}  // namespace tlt
