// Stores an accumulator by TMA, through a small staging buffer in shared memory:
//
//     copy total -> out[..]  =>  copy total -> out[..] via outgoing
//
// A warp holds 16 whole rows at a time. It writes a panel of them (up to 128 bytes wide) to its own
// part of the buffer, and its first lane starts a TMA store. That needs no block barrier, writes
// whole cache lines, and finishes in the background. Where TMA cannot write the tensor, the lanes
// read the panel back and store it coalesced. If the tensor is contiguous the other way, as after a
// turned gemm, the warp writes its panel transposed.
//
// Starting a store holds a warp up. Where that would happen in every step of a loop, an idle warp
// of the producer's warpgroup serves each group of consumers. It follows their control flow:
//
//     consumers                          their server
//     wait at Empty                      arrive at Empty
//     write the buffer                   wait at Full
//     arrive at Full                     start the stores, and wait until TMA has read the buffer
#pragma once

#include "lowering/threads.h"

namespace tlt {

/// The staging buffers whose stores a server starts. Requires: `split_roles`.
Names served_buffers(const Kernel& kernel);

Block lower_staged_store(const Copy& copy, bool is_served, Threads& threads);

/// What the server of warpgroup `group` does, at the thread level.
Block lower_server(const Names& served, const Expr& group, Threads& threads);

}  // namespace tlt
