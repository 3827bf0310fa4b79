// A matrix instruction that takes registers wants consecutive k in each lane. A tile that one gemm
// reads along its rows and another down its columns can lie well for only one of them:
//
//     copy q -> q_tile                          copy q -> q_tile
//     gemm k, q_tile -> s transpose_b    =>     copy q -> q_tile_transposed
//     gemm ds, q_tile -> dk                     gemm k, q_tile -> s transpose_b
//                                               gemm ds, q_tile_transposed -> dk
//
// The second load hits the cache, and each copy gets the layouts that suit it.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `regularize`.
/// Ensures: such a tile, if one copy loads it from a tensor, is two while shared memory lasts. The
/// second is a fragment if it is loaded outside every loop and is b of a gemm with few rows.
void separate_operands(Kernel& kernel, Context& context);

}  // namespace tlt
