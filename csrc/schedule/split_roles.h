// Warp specialisation: the copies that fill rings move to a producer, with their control flow.
//
//     for step in 0 .. n {    =>  for step in 0 .. n {
//       copy k[..] -> k_tile        acquire k_tile
//       gemm q, k_tile -> s         gemm q, k_tile -> s
//     }                           }
//                                 producer { for step in 0 .. n { copy k[..] -> k_tile } }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: both roles meet the rings in the same order, so they cannot deadlock.
void split_roles(Kernel& kernel, Context& context);

}  // namespace tlt
