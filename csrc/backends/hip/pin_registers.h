#pragma once

#include "passes/context.h"

namespace tlt {

inline constexpr int kSimds = 4;
/// The registers of a 32 x 32 MFMA, the shape that LLVM updates in place.
inline constexpr int64_t kLargeResult = 16;

/// A wave that has a SIMD to itself has 256 AGPRs beside its 256 VGPRs, and only MFMAs and memory
/// instructions can use them. Left alone, LLVM 22 puts the wrong values there, and copies them in
/// every step.
/// Requires: the thread level.
/// Ensures: where a loop crowds the VGPRs, its accumulators are pinned to AGPRs if nothing else
/// touches any MFMA's result, and otherwise its fetched tiles and the operands that stay the same
/// throughout.
void pin_registers(Kernel& kernel, Context& context);

}  // namespace tlt
