// A wave that has a SIMD to itself has 256 AGPRs beside its 256 VGPRs, which only MFMAs and memory
// instructions can use. LLVM 22 puts the wrong values there, and copies them in every step. A pin
// tells its register allocator which values belong there:
//
//     call $mfma_32x32x8(&c[0], ..)  =>  call $store_result_in_agprs(&c[0])
//                                        call $mfma_32x32x8(&c[0], ..)
#pragma once

#include "passes/context.h"

namespace tlt {

inline constexpr int kSimds = 4;
/// The registers of a 32 x 32 MFMA, the shape that LLVM updates in place.
inline constexpr int64_t kLargeResult = 16;

/// Requires: the thread level.
/// Ensures: a loop that is short of VGPRs has its accumulators pinned, if only MFMAs touch them.
/// Otherwise its loop-invariant operands and prefetched tiles are.
void pin_registers(Kernel& kernel, Context& context);

}  // namespace tlt
