// A reduction along the contiguous dimension calls a routine for each row:
//
//     reduce max s -> m along 1  =>  parallel i < 64 { m[i] = $reduce_row_max<16>(&s[i * 16]) }
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: oriented tiles. Ensures: no reduce remains. Any other kind combines whole rows.
void lower_reductions(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
