// The passes that spread tiles over a GPU's threads, in the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Every float8 is a float16 too, so a target without instructions for a format multiplies those.
///
///     shared a_tile: float8_e4m3fn[64, 64]  =>  shared a_tile: float16[64, 64]
///
/// Ensures: such a gemm has operands of float16. A tile that only carries them is converted once,
/// as it is filled, while shared memory lasts. Any other operand is converted by each warp.
void widen_operands(Kernel& kernel, Context& context);

/// Canonicalisation. An author may slice a fragment, reduce a shared tile or index registers at
/// random. Later passes see a few plain forms, and all else goes through shared memory.
///
///     fill f, 0.0                   =>  parallel e < 64 { f[e] = 0.0 }
///     reduce sum tile -> g along 1      copy tile -> tile_held
///                                       reduce sum tile_held -> g along 1
///
/// Ensures:
/// - No fill remains, nor a copy between fragments: they are parallel loops.
/// - A fragment is used whole by a tile operation, or regularly (accesses.h) by a parallel loop.
/// - A reduction works on fragments, and a gemm accumulates in a 32-bit fragment of its own.
/// - Matrix instructions can run each gemm that remains.
/// - The threads are whole warps.
/// - No tile operation touches a local buffer.
/// - An unrolled loop that only loads a shared tile, a piece at a time, is written out.
void regularize(Kernel& kernel, Context& context);

/// A matrix instruction that takes registers wants consecutive k in each lane. A tile that one gemm
/// reads along its rows and another down its columns can lie well for only one of them:
///
///     copy q -> q_tile                          copy q -> q_tile
///     gemm k, q_tile -> s transpose_b    =>     copy q -> q_tile_transposed
///     gemm ds, q_tile -> dk                     gemm k, q_tile -> s transpose_b
///                                               gemm ds, q_tile_transposed -> dk
///
/// The second load hits the cache, and each copy gets the layouts that suit it.
/// Requires: `regularize`.
/// Ensures: such a tile, if one copy loads it from a tensor, is two while shared memory lasts. The
/// second is a fragment if it is loaded outside every loop and is b of a gemm with few rows.
void separate_operands(Kernel& kernel, Context& context);

/// A load inside a parallel loop moves one element, behind its own bounds check. Where the elements
/// form a box, a copy moves them in vectors:
///
///     parallel i < 64 { x[i] = bias[n + i] }  =>  copy bias[n +: 64] -> bias_staged
///                                                 parallel i < 64 { x[i] = bias_staged[i] }
///
/// Requires: `regularize`. Acts on loops that are a single store into a fragment.
void stage_loads(Kernel& kernel, Context& context);

/// Without TMA, data moves from memory to memory through registers:
///
///     copy k[..] -> k_tile  =>  copy k[..] -> k_tile_staged
///                               copy k_tile_staged -> k_tile
///
/// Ensures: every copy has a fragment on one side, or fills a ring buffer. A small tile passes
/// through in one piece, so that the scheduler can prefetch it; a large one in a loop.
void stage_copies(Kernel& kernel, Context& context);

/// Layout inference: which thread holds each element of each fragment.
///
///     gemm q, k -> scores          1. seeds scores, with the warps split along its rows
///     reduce max scores -> top     2. top is scores without the columns
///     parallel: p = scores - top   3. the loop runs as scores lies, and p follows the loop
///     gemm p, v -> total           4. takes the plan in which p already fits, and seeds total
///
/// A seed fixes a layout outright. By priority: annotations, the innermost gemms, other gemms, and
/// coalesced access for the largest tile left. After each seed, layouts propagate to a fixed point.
/// They flow only to tiles of the same or fewer dimensions, so no search is needed.
/// Requires: `regularize`.
/// Ensures: every gemm has a plan, and every fragment and parallel loop a layout. They may still
/// disagree: see `convert_layouts`.
void infer_layouts(Kernel& kernel, Context& context);

/// The layout that a reduction leaves in its result.
Layout reduced_layout(const Reduce& reduce, const Kernel& kernel);

/// Resolves layout conflicts by a round trip through shared memory:
///
///     gemm p, v -> total  =>  copy p -> p_exchange
///                             copy p_exchange -> p_converted
///                             gemm p_converted, v -> total
///
/// Requires: `infer_layouts`.
/// Ensures: each statement finds its fragments in the layout that it needs, and an element's
/// replicas always agree. A reduction across warps has a scratch buffer.
void convert_layouts(Kernel& kernel, Context& context);

/// mma.sync and MFMA take their operands in registers. A whole shared operand would need too many,
/// so the gemm is cut along k, and each slice loads its own part:
///
///     gemm a, b -> c clear  =>  copy b[0 +: 16, 0 +: 64] -> b_slice
///                               gemm a[0 +: 64, 0 +: 16], b_slice -> c clear
///                               copy b[16 +: 16, 0 +: 64] -> b_slice
///                               gemm a[0 +: 64, 16 +: 16], b_slice -> c
///
/// Requires: `convert_layouts`. Ensures: a gemm is asynchronous, or has only fragments.
void slice_gemms(Kernel& kernel, Context& context);

/// Gives each shared tile the layout with the fewest bank conflicts. It tries row-major,
/// column-major and a reader's own order of rows, each with every XOR swizzle, and counts the
/// conflicts of the tile's copies.
///
///     shared t: ...  =>  shared t: ... layout {(offset 64 @64); (offset 64 @1) swizzle 8 64 8}
///
/// Requires: `slice_gemms`. Ensures: every shared tile has a layout. The operands of asynchronous
/// gemms lie in panels.
void lay_out_shared(Kernel& kernel, Context& context);

/// The passes through the banks that one warp's access takes: one for each lane group, and one for
/// each conflict. Each lane moves `bytes` at its byte offset.
int bank_passes(const std::vector<int64_t>& offsets, int bytes, const LaneGroups& groups,
                int banks);

}  // namespace tlt
