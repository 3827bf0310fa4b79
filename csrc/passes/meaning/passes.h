// The passes that make every target agree with the program, in the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Outside parallel loops, TileLang gives each thread its own copy of a fragment's element. That
/// shows only where threads store different values to it, and such a fragment becomes a local.
/// Throws a UserError if tile operations also divide it among the threads.
void localize_fragments(Kernel& kernel, Context& context);

/// Gives the work of hand-written roles to the whole block. A role is a branch on the thread's
/// index that holds tile operations or mbarriers:
///
///     if thread < 128 {                    gemm a, b -> c
///       gemm a, b -> c               =>    if thread < 128 { y[thread] = 1 }
///       y[thread] = 1                      arrivals[0] = arrivals[0] + 128
///       call $arrive(arrivals[0])
///     }
///
/// Roles that wait for each other get a fixed order (`order_roles.h`), or else take turns
/// (`take_turns.h`).
/// Ensures: no `$arrive`, `$wait` or `$meet` remains. A tile operation that may depend on which
/// threads reach it stands under `if $together(...)`.
/// Throws a UserError if threads of one role may disagree on one of those.
void merge_roles(Kernel& kernel, Context& context);

/// Checks the layouts that an author gave. They number threads, not knowing the size of a warp:
///
///     layout {(lane 128 @1)}  =>  layout {(lane 32 @1) (warp 4 @1)}
///
/// Ensures: each given layout puts every element in a place of its own that the block has. The
/// report names those that do not, which are left to inference. A CPU keeps none.
void accept_layouts(Kernel& kernel, Context& context);

/// Makes a loop's condition an ordinary statement, so that its loads get barriers like any others:
///
///     for i in 0 .. n while x[0] < 9 {  =>  goes_on[0] = x[0] < 9
///       ...                                 for i in 0 .. n while goes_on[0] {
///     }                                       ...
///                                             goes_on[0] = x[0] < 9
///                                           }
///
/// Ensures: each loop's condition is a load of a local flag, and such a loop is not pipelined.
void hoist_conditions(Kernel& kernel, Context& context);

/// A statement reads what it needs before it writes. Threads and vector lanes go through a tile in
/// no fixed order, so whatever a statement could overwrite too soon is first set aside:
///
///     copy t[0 +: 63] -> t[1 +: 63]      =>      copy t[0 +: 63] -> t_before
///                                                copy t_before -> t[1 +: 63]
///
/// The iterations of a parallel loop are independent by the author's promise, but a caller who
/// passes one tensor under two names could break that promise. Such a loop's loads go first too.
/// Requires: `hoist_conditions`.
/// Ensures: no copy or reduction overwrites an element that it has yet to read, and no
/// tile operation or loop changes what its positions, bounds or value are loaded from.
/// Throws a UserError where loads cannot go first: they are too many, or stand in an inner loop.
void read_first(Kernel& kernel, Context& context);

/// Brings all threads to each barrier, shuffle and vote. A branch around one becomes a mask, and a
/// loop runs for as long as any thread needs it:
///
///     if thread < n {          taken[0] = thread < n
///       t[thread] = 1    =>    if taken[0] { t[thread] = 1 }
///       barrier                barrier
///     }
///
/// So does a branch in which threads hand values to each other, so that it can get its barriers,
/// and one around a tile operation, which runs once if all of its threads arrive.
/// Requires: `hoist_conditions`.
/// Ensures: each `$exchange` and `$ballot` is the target's shuffle, or goes through a shared tile.
void converge_threads(Kernel& kernel, Context& context);

/// Code for single threads is a parallel loop over the block's threads:
///
///     let row = thread // 4                  parallel t < 128 { row[0] = t // 4 }
///     tile[thread] = x[row]            =>    parallel t < 128 { tile[t] = x[row[0]] }
///     y[block] = tile[0]                     y[block] = tile[0]
///
/// Barriers then fall between the loops as they do between any statements, and a CPU, where each
/// thread's own variables become arrays, runs the loops in turn.
/// Requires: `hoist_conditions`.
/// Ensures: outside parallel loops, all threads compute the same values and take the same branches.
/// Throws a UserError if what needs the whole block stands under a divergent branch.
void spread_threads(Kernel& kernel, Context& context);

/// Outside parallel loops, one thread does an atomic add for the block and broadcasts its result:
///
///     n[0] += 1 returning old  =>  parallel e < 1 {
///                                    n[0] += 1 returning found
///                                    old_cell[0] = found[0]
///                                  }
///                                  old[0] = old_cell[0]
///
/// Ensures: an atomic add goes to a tensor or, element by element, to a GPU's shared tile. Where
/// only one thread can reach its target, it is a plain addition.
void settle_atomics(Kernel& kernel, Context& context);

/// Orders loop-carried output dependences. `insert_barriers` separates different statements, but
/// one store can also overwrite its own element of an earlier step, from another thread:
///
///     for step in 0 .. 4 {           =>  for step in 0 .. 4 {
///       copy f -> y[step * 8 +: 64]        barrier
///     }                                    copy f -> y[step * 8 +: 64]
///                                        }
///
/// Most stores advance by their whole extent, or stay in place, and get no barrier.
/// Requires: `spread_threads`. Ensures: of two steps' stores to one element, the later stays.
void order_steps(Kernel& kernel, Context& context);

}  // namespace tlt
