// The CPU's own passes, in the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// A bounds check on every element would keep a loop from vectorising. A copy checks only once:
///
///     parallel i < 64 { c[i] = bias[n + i] }  =>  copy bias[n +: 64] -> bias_tile
///                                                 parallel i < 64 { c[i] = bias_tile[i] }
///
/// Ensures: where a parallel loop reads, overwrites or adds to a box of a global tensor, it does so
/// in a tile. Gathers, scatters and conditional stores stay as they are.
void stage_accesses(Kernel& kernel, Context& context);

/// Copy propagation. On a GPU a copy between tiles changes a layout, which the CPU does not need:
///
///     copy scores -> weights    =>  gemm scores, v -> total
///     gemm weights, v -> total
///
/// Ensures: a tile that is only ever a copy of another of its type, and is read only while that one
/// stays unchanged, is replaced by it.
void merge_tiles(Kernel& kernel, Context& context);

/// Copies the operands that the micro-kernel cannot take as they are:
///
///     gemm a[0 +: 64, 0 +: 32], b -> c  =>  copy a[0 +: 64, 0 +: 32] -> a_copy
///                                           gemm a_copy, b -> c
///
/// Ensures: the operands of a gemm are whole two-dimensional tiles, and c is neither a nor b.
/// c is a float32 or an int32, and a and b have that type once they are widened.
void stage_operands(Kernel& kernel, Context& context);

/// Where the target has a dot product of bfloat16, a lane holds two consecutive values of k. Each
/// operand then gets a tile of such pairs, packed from its own source if one copy fills it:
///
///     copy x[..] -> a     =>  copy x[..] -> a_pairs
///     gemm a, b -> c          copy b -> b_pairs
///                             gemm a_pairs, b_pairs -> c
///
/// Requires: staged operands. Ensures: one copy fills each tile of pairs, and one gemm reads it.
void pair_operands(Kernel& kernel, Context& context);

/// A CPU computes on 32-bit lanes, so a narrow value is widened once, as it is packed into a tile:
///
///     shared p: bfloat16[64]       =>  shared p: float32[64]
///     p[i] = cast(s[i], bfloat16)      p[i] = cast(cast(s[i], bfloat16), float32)
///
/// Ensures: only tiles of pairs have a type of under 32 bits, and no result changes.
void widen_tiles(Kernel& kernel, Context& context);

/// Chooses the dimension along which each tile is contiguous, which is where its vectors lie.
///
/// A gemm's vectors lie along m, n or k, and the two matrices that span that axis must be
/// contiguous along it. In attention, with * on the contiguous dimension:
///
///     many queries   scores[m*, n] = q[m*, d] k[n, d*]    total[m, d*] = p[m*, n] v[n, d*]
///     one query      scores[m, n*] = q[m, d*] k[n, d*]    total[m, d*] = p[m, n*] v[n, d*]
///
/// The first transposes q, once, and then reduces without crossing lanes. The second takes dot
/// products, and wastes no lanes on absent queries. The costs in sweep.h decide.
/// Requires: staged operands and widened tiles.
/// Ensures: every shared tile and fragment has a layout. Each gemm's operands suit its cheapest
/// axis, if need be as transposed copies, and their rows hold whole vectors.
void orient_tiles(Kernel& kernel, Context& context);

/// Turns each gemm into loops around a micro-kernel, here of 6 rows by 2 vectors:
///
///     gemm a, b -> c  =>  for strip in 0 .. 8 {
///                           for group in 0 .. 16 { call $multiply_block<6, 2, 0>(..) }
///                         }
///
/// Requires: oriented tiles.
/// Ensures: an operand that is too little reused to repay its packing is read straight from its
/// tensor, where all of it but the end of its depth is in range. Long sums are taken in blocks: see
/// sum_in_blocks.h.
void lower_gemms(Kernel& kernel, Context& context);

/// Numbers the blocks as tasks:
///
///     grid [x < 8, y < n]  =>  grid [task < 8 * n]
///                                let x = task % 8
///                                let y = task // 8
///
/// Blocks that add tiles to the same places are neighbours, and one task runs them all where
/// `fills_threads` says so. Their sums then have a fixed order, and stay in one core's cache.
/// Ensures: the grid has one index, an int64.
void flatten_grid(Kernel& kernel, Context& context);

/// Clips each copy to its tensors, and calls the fastest routine that its strides allow:
///
///     copy k[row +: 64, 0 +: 64] -> t  =>  if rows - row < 64 { fill t, 0.0 }
///                                          if row < rows { call $copy_rows(&t[0], ..) }
///
/// Requires: oriented tiles. Ensures: no copy remains. An atomic one of float32 adds whole
/// vectors under a lock, and any other is a parallel loop.
void lower_copies(Kernel& kernel, Context& context);

/// A reduction along the contiguous dimension calls a routine for each row:
///
///     reduce max s -> m along 1  =>  parallel i < 64 { m[i] = $reduce_row_max<16>(&s[i * 16]) }
///
/// Requires: oriented tiles. Ensures: no reduce remains. Any other kind combines whole rows.
void lower_reductions(Kernel& kernel, Context& context);

/// Turns fills and parallel loops into nests that the host compiler can vectorise:
///
///     parallel j < 64 {      =>  for j in 0 .. 64 vectorized {
///       if c { t[j] = 0.0 }        t[j] = select(c, 0.0, t[j])
///     }                          }
///
/// Requires: oriented tiles. Ensures: the innermost loop runs along their contiguous dimension.
void vectorize_loops(Kernel& kernel, Context& context);

/// Flattens indices, and checks those of tensors:
///
///     t[i, j] = x[i, j]  =>  t[i * 64 + j] = select(i < rows, x[i * stride + j], 0.0)
///
/// Requires: only lets, stores, branches, serial loops, calls and barriers remain.
/// Ensures: the thread level. Barriers are gone, since one thread runs the block. Fragments, and
/// locals too large for the stack, are shared tiles, each with an offset in the workspace.
void lower_accesses(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
