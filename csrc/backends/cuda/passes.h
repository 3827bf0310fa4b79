// NVIDIA's own passes, in the order in which they run.
#pragma once

#include <optional>

#include "lowering/threads.h"

namespace tlt {

/// Turns and a server each keep a few more registers live, so a modest schedule has neither.
inline bool may_spend_registers(const Context& context) {
  const int wish = context.options.schedule;
  return wish != Options::kAsWritten && wish != Options::kFrugal;
}

/// TileLang's users pass a result through a shared tile to make its stores wide. `stage_stores`
/// does that with no barrier and far less memory, so the tile goes:
///
///     copy total -> out_tile    =>  copy total -> out[..]
///     copy out_tile -> out[..]
///
/// Ensures: no shared tile of a tensor's type serves only to carry an accumulator there.
void forward_stores(Kernel& kernel, Context& context);

/// On NVIDIA an IEEE division takes a dozen instructions, a branch and a call. Where a row is
/// divided by one value, as at the end of a softmax, its reciprocal can be computed once. The
/// prelude's `divide_f32` multiplies by that reciprocal, which the vendor's compiler then hoists:
///
///     x[i, j] = x[i, j] / sum[i]  =>  x[i, j] = $divide_f32(x[i, j], sum[i])
///
/// Ensures: a divisor is so shared if it is in registers, and the same along a long last index of a
/// loop. A quotient is still correctly rounded, unless it or its dividend is below 2^-100.
void share_divisors(Kernel& kernel, Context& context);

/// Neighbouring blocks often load the same tile: two blocks of a product's row need the same rows
/// of a. In a cluster each loads half of that tile, and TMA delivers both halves to both.
///
///     grid [x < X, y < Y]          =>      grid [pair < ceildiv(X, 2), y < Y] cluster 2
///                                            let x = min(pair * 2 + rank, X - 1)
///
/// Where X is odd the last tile is computed twice, and both blocks store the same values.
/// Requires: `assign_rings`.
/// Ensures: if the options ask for a cluster and the kernel allows it, each ring whose source the
/// cluster's blocks share is `multicast`. Otherwise the report says why not.
void form_clusters(Kernel& kernel, Context& context);

Expr rank_in_cluster(int size);

/// TMA and wgmma reach shared memory through the "async proxy". A barrier does not order them
/// against a thread's own loads and stores, so the thread fences those first:
///
///       copy weights -> tile
///     + call $fence_async()     or the wgmma after the barrier may read old bytes
///       barrier
///       copy ring -> values
///     + call $fence_async()     or TMA may refill the slot too soon
///       release ring
///
/// Requires: `insert_barriers` and `split_roles`.
/// Ensures: a fence follows each thread's stores to an operand of an asynchronous gemm, and its
/// loads from a ring, before it lets others go on. Outside a pipelined loop, such a release waits
/// until the next gemm has started.
void insert_fences(Kernel& kernel, Context& context);

/// A barrier in every step would keep two warpgroups in step: both would multiply, and then both
/// would leave the matrix cores idle. So the barrier is split. The second group, the follower,
/// starts the gemms around it only when the leader has queued its own:
///
///                             follower: arrive at A, wait at B
///     gemm p, v -> o          gemm p, v -> o
///     barrier             =>  leader: wait at A
///     gemm tile, k -> d       gemm tile, k -> d
///                             leader: arrive at B
///
/// Requires: `insert_fences`.
/// Ensures: a pipelined loop of two warpgroups is staggered if it has one barrier, which stands
/// between a copy and asynchronous gemms. One further from its copy holds no warp up. Whatever the
/// barrier ordered stays ordered.
void stagger_groups(Kernel& kernel, Context& context);

/// The thread-level form of one of those three steps, or nothing for another statement.
std::optional<Block> lower_turn(const Stmt& stmt, const Threads& threads);

/// Where threads add up each step's product, a warpgroup leaves the matrix cores to the other only
/// for as long as that takes. The loop's branch and its wait for a slot would add half as much
/// again, so they move to where a gemm is in flight:
///
///     for step in 0 .. n {              acquire tile; ...; gemm tile, b -> part
///       acquire tile              =>    for step in 1 .. n {
///       ...                               acquire tile
///       gemm tile, b -> part              await 0; total += part
///       await 0; total += part            ...; gemm tile, b -> part
///     }                                 }
///                                       await 0; total += part
///
/// Requires: `insert_fences`. Acts on loops with several gemms, which all start from zero.
void rotate_steps(Kernel& kernel, Context& context);

/// The matrix cores interleave the gemms of warpgroups that start them together. Those groups then
/// finish together, do their arithmetic together, and stay in step. A fixed round keeps them apart:
///
///                             wait for the group before
///     gemm q, k -> scores     gemm q, k -> scores
///     gemm p, v -> o      =>  gemm p, v -> o
///                             let the next group go
///     softmax                 softmax
///
/// Requires: `stagger_groups` and `rotate_steps`.
/// Ensures: a pipelined loop without barriers has turns if its gemms start together, one feeds
/// another, and it has three warpgroups, or two and no branch.
void alternate_groups(Kernel& kernel, Context& context);

/// The thread-level form of a step of that round, or nothing for another statement.
std::optional<Block> lower_alternation(const Stmt& stmt, const Threads& threads);

/// Works around ptxas 12.8 to 13.0, which can free a wgmma's register operand although the loop's
/// next step multiplies it again: attention's weights then overwrite its queries. ptxas does keep a
/// value that an ordinary instruction reads later, so such an operand gets a read that never runs:
///
///     for step in 0 .. n { gemm q, k -> s }  =>  for step in 0 .. n { gemm q, k -> s }
///                                                call $keep_operand<64>(&q[0])
///
/// The read also stops ptxas before 13.3 from merging an operand with the registers that it was
/// copied from, which may be overwritten while the gemm is in flight.
/// tests/support/wgmma_operands.py looks for both faults in the machine code.
/// Requires: `insert_awaits`.
/// Ensures: each register operand of an asynchronous gemm is read by `keep_operand` after the gemm,
/// with no write in between, unless every such gemm gets a value that was just loaded or converted.
/// Those are exempt because a read in a hot loop costs up to 15% of attention's speed.
void keep_operands(Kernel& kernel, Context& context);

/// Lowers an NVIDIA kernel to the thread level. A producer becomes one more warpgroup, in which a
/// single thread issues the TMA loads, and all do the gathers (gathers.h). It gives most of its
/// registers to the consumers:
///
///     threads 256 { A } producer { B }  =>  threads 384 {
///                                             if 8 <= warp { call $shrink_registers<24>()  B }
///                                             else { call $grow_registers<240>()  A }
///                                           }
///
/// Its other warps start the consumers' TMA stores, where those are in a loop (tma_stores.h).
/// Requires: `insert_awaits`.
void lower_roles(Kernel& kernel, Context& context);

}  // namespace tlt
