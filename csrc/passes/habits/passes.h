// TileLang's compiler keeps every tile where its author put it, so its users have habits that suit
// it: results pass through shared memory, and loops stand for copies. These passes undo them on
// NVIDIA, in the order in which they run. Programs that a tuner sizes are written without them.
#pragma once

#include <optional>

#include "passes/context.h"

namespace tlt {

/// A register array needs constant indices, and a vendor's compiler overlaps loads only within one
/// step of a rolled loop.
///
/// Ensures: a serial loop of few, cheap steps is unrolled. One of a few stores is written out,
/// so that the passes below see its indices as numbers.
void unroll_loops(Kernel& kernel, Context& context);

/// Gives each value of a variable a name, so that a producer can work out the stable ones too:
///
///     first[0] = min(starts[i], n)         =>  let first_value = min(starts[i], n)
///     copy k[first[0] +: 64] -> k_tile         copy k[first_value +: 64] -> k_tile
///
/// Ensures: a fragment of one element that only scalar statements set is such a variable too.
void name_scalars(Kernel& kernel, Context& context);

/// An irregular index would take a fragment through shared memory. One that is a copy of memory
/// has been there already:
///
///     copy tile -> f                            =>  copy tile -> f
///     parallel i, j { x[i, j] = f[i, j // 2] }      parallel i, j { x[i, j] = tile[i, j // 2] }
void read_sources(Kernel& kernel, Context& context);

/// Ensures: unless the program addresses single threads, a block has twice as many where its
/// fragments would spill, and none that no statement has work for. A product that leaves room for a
/// second block has half as many, so that one block multiplies while the other stores.
void fit_threads(Kernel& kernel, Context& context);

/// A copy moves vectors, can run a step early, and may go by TMA. A loop's accesses become copies
/// where their elements form a box:
///
///     parallel i < 64, j < 64 {            =>  copy q[n +: 64, 0 +: 64] -> q_box
///       tile[i, j] = q[n + i, j] * c           parallel i, j { tile_box[i, j] = q_box[i, j] * c }
///     }                                        copy tile_box -> tile
///
/// Ensures: a loop that only moves or adds one box to another is one copy. In any other, the
/// accesses that no branch guards pass through fragments, while registers last.
void find_copies(Kernel& kernel, Context& context);

/// That one copy, if the statement is such a loop.
std::optional<Copy> as_one_copy(const Stmt& stmt, const Kernel& kernel);

/// An author who counts laps and slots in two loops gets one, which can be pipelined:
///
///     for lap in 0 .. 16 {                 =>  for step in 0 .. 32 {
///       for slot in 0 .. 2 {                     gemm tiles[step % 2], b -> c
///         gemm tiles[slot], b -> c
void join_slot_loops(Kernel& kernel, Context& context);

/// An author who fills slots by hand gives a tile one more dimension. A ring needs none:
///
///     copy a[..] -> tiles[k % 2]       =>  copy a[..] -> tiles
///     gemm tiles[k % 2], b -> c            gemm tiles, b -> c
///
/// Ensures: a tile loses its first dimension if each use is of the slot that was loaded last.
void drop_slots(Kernel& kernel, Context& context);

/// Where the author's slots must stay, they become the rows of one tile, which wgmma can read:
///
///     gemm q, keys[k % 2, 0 +: 64, ..] -> s    =>  gemm q, keys[k % 2 * 64 +: 64, ..] -> s
void stack_slots(Kernel& kernel, Context& context);

/// A shared tile that is used for one value after another becomes a tile for each. That may then
/// be a ring, or a fragment.
///
/// Ensures: a tile is so split if each of its values is set whole, and used only in that block.
/// So are the boxes of it that the kernel's last statements each set from a fragment and use alone.
void split_lives(Kernel& kernel, Context& context);

/// A shared tile that only carries a value from one statement to another becomes a fragment:
///
///     copy weights -> tile            =>  copy weights -> tile       now in registers
///     gemm tile, v -> total               gemm tile, v -> total
///     copy total -> out_tile              copy total -> out[..] atomic
///     copy out_tile -> out[..] atomic
///
/// Ensures: a tile stays if it transposes, joins two gemms' layouts, or is worth loading early.
void hold_tiles(Kernel& kernel, Context& context);

/// Neither TMA nor cp.async converts. So a float32 tile that only carries a tensor's 16-bit floats
/// to other copies takes their type.
void narrow_tiles(Kernel& kernel, Context& context);

/// Ensures: nothing is stored to a buffer on chip on which no result depends.
void drop_unread(Kernel& kernel, Context& context);

/// A product's loop with a shallow k pays for its barriers twice as often, and loads half lines:
///
///     for k in 0 .. 64 {                     =>  for k in 0 .. 32 {
///       copy a[.., k * 32 +: 32] -> a_tile         copy a[.., k * 64 +: 64] -> a_tile
///
/// Ensures: a loop of two loads and their gemm has steps of 128 bytes, if their number allows.
void merge_steps(Kernel& kernel, Context& context);

/// Ensures: a loop that loads tiles and multiplies has two stages or more, if they fit.
void pipeline_loops(Kernel& kernel, Context& context);

}  // namespace tlt
