// AMD's own passes, in the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Without an instruction for it, rounding to the nearest even bfloat16 and keeping a NaN takes 4.5
/// instructions a value. With ties away from zero it takes 2.5:
///
///     p[i, j] = cast(s[i, j], bfloat16)  =>  p[i, j] = $to_bf16_operand(s[i, j])
///
/// Ensures: a loop rounds so into a fragment that only feeds gemms, such as attention's weights.
/// What a kernel stores is still rounded to even.
void round_operands(Kernel& kernel, Context& context);

/// A wave issues in order, so its matrix core idles through any run of other instructions. This is
/// a modulo scheduler at the level of single instructions:
///
///     mfma mfma mfma exp exp read read  =>  mfma exp read mfma exp mfma read
///
/// In order/, straighten.h and rename.h cut a step into small operations, step_graph.h finds their
/// edges, frames.h chooses the order of the gemms and the places of the barriers, placement.h fills
/// the gaps between them, and write_out.h makes the loop again, with fences that LLVM must keep.
/// Requires: the thread level.
/// Ensures: two accesses to memory that a barrier ordered still have one between them. The report
/// gives the modelled step of each loop that multiplies, or the reason why it keeps its order.
void interleave(Kernel& kernel, Context& context);

/// Where a block loops over tiles, LLVM computes every address of a tile's start and end before
/// that loop, and so holds them through each step. It cannot do that with a copy of the lane's
/// number:
///
///     for tile { steps; store(lane) }  =>  for tile { steps; let own = $fresh(lane); store(own) }
///
/// Requires: `interleave`. Acts only on a kernel that has spilled, and so has a margin.
void refresh_lanes(Kernel& kernel, Context& context);

inline constexpr int kSimds = 4;
/// The registers of a 32 x 32 MFMA, the shape that LLVM updates in place.
inline constexpr int64_t kLargeResult = 16;

}  // namespace tlt
