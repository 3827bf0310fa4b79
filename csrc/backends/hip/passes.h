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

/// A wave issues in order, so a burst of memory instructions leaves its matrix core idle. Those
/// that feed the next gemm slice are therefore spread among this slice's MFMAs:
///
///     mfma mfma mfma mfma read read  =>  read mfma read mfma mfma mfma
///
/// The statements stay where they are. Calls of `$schedule_group` ask LLVM's scheduler for that
/// order, and it keeps every dependence, so no result can change.
/// Requires: the thread level. Ensures: each loop with matrix instructions has those hints.
void interleave(Kernel& kernel, Context& context);

/// A wave that has a SIMD to itself has 256 AGPRs beside its 256 VGPRs, which only MFMAs and memory
/// instructions can use. LLVM 22 puts the wrong values there, and copies them in every step. A pin
/// tells its register allocator which values belong there:
///
///     call $mfma_32x32x8(&c[0], ..)  =>  call $store_result_in_agprs(&c[0])
///                                        call $mfma_32x32x8(&c[0], ..)
///
/// Requires: the thread level.
/// Ensures: a loop that is short of VGPRs has its accumulators pinned, if only MFMAs touch them.
/// Otherwise its loop-invariant operands and prefetched tiles are.
void pin_registers(Kernel& kernel, Context& context);

inline constexpr int kSimds = 4;
/// The registers of a 32 x 32 MFMA, the shape that LLVM updates in place.
inline constexpr int64_t kLargeResult = 16;

}  // namespace tlt
