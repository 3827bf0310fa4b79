// The passes that decide when things happen and who waits, in the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Chooses the copies that a producer warp will do by TMA. Each one's tile becomes a ring buffer,
/// whose slots the producer fills and the consumers acquire and release, all in the same order:
///
///     shared k_tile: ...    =>  shared k_tile: ... layout {..} ring 2
///     copy k[..] -> k_tile      copy k[..] -> k_tile
///     gemm q, k_tile -> s       gemm q, k_tile -> s
///                               release k_tile
///
/// A copy qualifies if the copy engine can read its source, nothing else writes its tile, every
/// reader follows it in its own block, and the producer can work out by itself when it runs.
/// So do copies that fill a tile together, in order and in equal pieces of its rows, and gathers.
/// Requires: `regularize`.
/// Ensures: such a tile has a panel layout and a depth. Its copy stands just before its first
/// reader, and a release just after its last. The report says why other copies were declined.
void assign_rings(Kernel& kernel, Context& context);

/// A load straight into an accumulator's layout takes many narrow accesses, and its registers for
/// as long as they are under way. So a loop's large one, such as a bias, passes through a ring:
///
///     copy bias[..] -> added  =>  copy bias[..] -> bias_ring
///                                 copy bias_ring -> added
///                                 release bias_ring
///
/// Requires: `assign_rings`, and `lay_out_shared`. Acts while shared memory lasts.
void stream_fragments(Kernel& kernel, Context& context);

/// Where two stages of a loop's tiles would not fit, one and a half may. So a loop of one stage
/// gets second slots while shared memory lasts, first for the tiles that a step holds longest.
/// Requires: `assign_rings`.
void spare_slots(Kernel& kernel, Context& context);

/// Turns `ring 1` into `ring 2` while shared memory lasts, so that a persistent block loads its
/// next tile's operand early. Run it once everything else has its memory.
void deepen_rings(Kernel& kernel, Context& context);

/// Why the copy engine cannot address a region of a global tensor, or nothing if it can.
std::string tensor_map_objection(const Buffer& tensor, const Region& region);

/// Turns a pipelined loop's loads into cp.async, which skips the registers:
///
///     copy a[..] -> a_staged   =>  copy a[..] -> a_tile via a_staged
///     copy a_staged -> a_tile      call $copy_async_wait<1>()
///     gemm a_tile, b -> c          barrier
///                                  acquire a_tile
///                                  gemm a_tile, b -> c
///
/// The tile has a slot for each step in flight. The one barrier both publishes this step's slots
/// and frees the last one's, so `copy_ahead` puts the next copies just after it. Requires:
/// `lay_out_shared`. Ensures: such a tile is `ahead`, as far as shared memory lasts. The report
/// says why others are not.
void stream_tiles(Kernel& kernel, Context& context);

/// Why one cp.async cannot do both a load into registers and their store to a shared tile.
std::string async_copy_objection(const Copy& fetch, const Copy& commit, const Kernel& kernel);

/// Double-buffers a tile through which a loop's warps exchange a fragment. That saves the barrier
/// before its write, so warps can drift apart and overlap their gemms with their arithmetic:
///
///     shared tile: bfloat16[64, 64]  =>  shared tile: bfloat16[64, 64] alternates
///
/// Ensures: while shared memory lasts, a tile `alternates` if one copy in a loop writes all of it,
/// and all its readers follow in that loop's body. The next step's barrier between write and reads
/// then also keeps this step's reads ahead of the next write to their slot.
void alternate_tiles(Kernel& kernel, Context& context);

/// Chooses the order of a pipelined loop's statements, and which of them work on the step before or
/// the step after, so that the processor's units are busy together:
///
///     gemm q, k -> s        =>  gemm q, k -> s
///     parallel { p = f(s) }     gemm p, v -> o           of the step before
///     gemm p, v -> o            parallel { p = f(s) }    while that gemm runs
///
/// loop_graph.h states the problem, timeline.h prices a schedule, and search.h finds a cheap one.
/// Requires: `lay_out_shared`, and each tile's slots.
/// Ensures: the report gives each loop's bound, its predicted step, and the reason for the gap.
void schedule_loops(Kernel& kernel, Context& context);

/// Warp specialisation: the copies that fill rings move to a producer, with their control flow.
///
///     for step in 0 .. n {    =>  for step in 0 .. n {
///       copy k[..] -> k_tile        acquire k_tile
///       gemm q, k_tile -> s         gemm q, k_tile -> s
///     }                           }
///                                 producer { for step in 0 .. n { copy k[..] -> k_tile } }
///
/// Ensures: both roles meet the rings in the same order, so they cannot deadlock.
void split_roles(Kernel& kernel, Context& context);

/// Puts a barrier wherever two threads' accesses to memory could race, and one of them writes:
///
///     copy f -> tile  =>  copy f -> tile
///     copy tile -> g      barrier
///                         copy tile -> g
///
/// Requires: `plan_shared`, since tiles that share bytes conflict too. Ring buffers need none.
/// Ensures: no barrier is inside a branch that only some warps take.
void insert_barriers(Kernel& kernel, Context& context);

/// An asynchronous gemm is waited for as late as its effects allow:
///
///     gemm q, k_tile -> scores        in flight: qk
///     release k_tile                  put off until qk has finished
///     gemm p, v_tile -> total         in flight: qk, pv
///   + await 1; release k_tile         the next statement touches scores
///     parallel: scores = ...
///   + await 0                         the next statement writes p
///     parallel: p = scores
///
/// Requires: `insert_barriers`.
/// Ensures: nothing touches the registers of a gemm in flight, and no release or barrier lets its
/// shared operands be overwritten. Gemms stay in flight from one iteration to the next only in a
/// loop that does nothing but accumulate. Of a product in pieces, each frees a tile with only one
/// slot as soon as the next has started.
void insert_awaits(Kernel& kernel, Context& context);

/// Whether two asynchronous gemms, if they are neighbours, run as one of twice the width. They must
/// have one left operand, and right operands that are each one panel of whole rows.
bool share_instructions(const Stmt& first, const Stmt& second, const Kernel& kernel);

/// Whether a loop holds nothing but asynchronous gemms that add, from rings of several slots.
bool only_accumulates(const For& loop, const Kernel& kernel);

}  // namespace tlt
