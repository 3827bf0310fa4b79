// The passes that remove work, in the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// A load that is the same in every iteration of a parallel loop happens once, before it. A
/// vendor's compiler cannot do this, since a GPU's guarded load is inline assembly.
///
///     parallel i < 64 {                        let slope = slopes[head]
///       s[i] = s[i] - slopes[head]      =>     parallel i < 64 {
///     }                                          s[i] = s[i] - slope
///
/// Moves only the loads of tensors that the kernel never writes. Those are safe anywhere, since one
/// that is out of range gives zero.
void hoist_loads(Kernel& kernel, Context& context);

/// Keeps a loop-invariant left operand, such as attention's queries, in registers, which saves
/// reading shared memory in every step. With TMA it still arrives in its tile, and is copied out.
///
///     shared q_tile: bfloat16[256, 128]  =>  fragment q_tile: bfloat16[256, 128]
///
/// Ensures: a tile that is loaded before a loop, and is a in that loop's gemms, is so held if it is
/// small.
void hold_operands(Kernel& kernel, Context& context);

/// Moves the cross-thread part of a running sum out of its loop:
///
///     for step in 0 .. n {                =>  for step in 0 .. n {
///       reduce sum x -> total accumulate        reduce sum x -> total accumulate within
///     }                                       }
///                                             reduce sum x -> total across
///
/// Until then each thread holds a partial sum, its "share". That is sound if the loop only
/// scales the shares or adds them to one another. A sum that starts elsewhere than at zero is first
/// divided among them.
/// Requires: `convert_layouts`.
void defer_sums(Kernel& kernel, Context& context);

/// Skips a mask in the steps where it hides nothing:
///
///     parallel j < 64 {                       =>  if keys <= first + 63 {
///       if keys <= first + j { s[j] = -inf }        parallel j < 64 { ... }
///     }                                           }
///
/// The branch is uniform. Unlike peeling the enclosing loop, it keeps one copy of that loop's body,
/// and it serves windows, whose masked steps lie at both ends.
/// Ensures: a parallel loop that changes nothing unless a comparison of its indices holds is
/// skipped where that comparison holds nowhere. `x = select(c, x, y)` counts as such a loop.
void guard_masks(Kernel& kernel, Context& context);

/// A row's maximum exceeds a limit only if some thread's part of the row does. So where it matters
/// only above a limit, as in attention, threads test their own parts and seldom need to shuffle:
///
///     reduce max s -> top                          =>  reduce max s -> top within
///     parallel i { if limit[i] < top[i] { ... } }      if any lane has limit[i] < top[i] {
///                                                        reduce max s -> top across
///                                                        parallel i { ... }
///                                                      }
///
/// Hopper has a three-way integer maximum, so there the test compares the floats' bits. That orders
/// only floats that are not negative: a negative limit takes the slow path in every step.
/// Requires: `convert_layouts`.
/// Ensures: a maximum within warps is so guarded if only the parallel loops just after it read it,
/// each wholly under the same comparison, and they write only registers. No value changes.
void guard_maxima(Kernel& kernel, Context& context);

/// Attention's rescaling factors are mostly exactly 1. A thread has few factors and many elements,
/// so a test is far cheaper than the multiplications:
///
///     parallel i, j { x[i, j] = x[i, j] * f[i] }  =>  if any lane has f[i] != 1.0 {
///                                                       parallel i, j { ... }
///                                                     }
///
/// Requires: `convert_layouts`.
/// Ensures: in a loop, a warp skips such a statement, and likewise one that subtracts zeros. Where
/// a factor comes from `a * c - b * c`, that becomes `(a - b) * c`: with a fused multiply-add,
/// equal `a` and `b` would not give 0. No other value changes.
void skip_identities(Kernel& kernel, Context& context);

/// A load or a division that follows only a tile's rows, or only its columns, happens once for
/// each. A vendor's compiler misses those that stand behind a bounds check or an `and`.
///
///     parallel i, j {                        parallel i { of_row[i] = doc[m + i] }
///       s[i, j] = doc[m + i] == doc[n + j]   parallel j { of_column[j] = doc[n + j] }
///     }                                  =>  parallel i, j { s[i, j] = of_row[i] == of_column[j] }
///
/// Requires: `guard_masks`, which reasons about the indices.
void hoist_sides(Kernel& kernel, Context& context);

/// A load from a tensor brings its address and its bounds check, and both repeat its indices. So in
/// a parallel loop, a load that is used twice, or that gives an index, gets a name:
///
///     s[i, j] = bias[kind[i, j]]  =>  let kind_value = kind[i, j]
///                                     s[i, j] = bias[kind_value]
///
/// A vendor's compiler takes long to find that out, since each copy has a branch of its own.
/// Requires: `hoist_sides`, which moves whole values.
void share_loads(Kernel& kernel, Context& context);

/// Dead-code elimination, at either level:
///
///     let unused = n + 1    =>  x[0] = 1
///     if true { x[0] = 1 }
///
/// Ensures: every let and buffer is used, no branch or loop is empty, and no branch is constant.
void remove_unused(Kernel& kernel, Context& context);

/// A GPU takes some 25 instructions to divide integers, and a CPU has no vector instruction for it.
/// Where each element of a tile is divided by
/// one of the launch's numbers, the host supplies a reciprocal, and five do:
///
///     x[i, j] // max(n, 1)  =>  $signed_quotient(x[i, j], ..., $on_host(4294967295 // max(n, 1)))
///
/// Requires: `guard_masks`, which reasons about the division as it was.
void divide_by_arguments(Kernel& kernel, Context& context);

}  // namespace tlt
