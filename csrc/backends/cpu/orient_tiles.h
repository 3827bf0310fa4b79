// Chooses the dimension along which each tile is contiguous, which is where its vectors lie.
//
// A gemm's vectors lie along m, n or k, and the two matrices that span that axis must be contiguous
// along it. In attention, with * on the contiguous dimension:
//
//     many queries   scores[m*, n] = q[m*, d] k[n, d*]    total[m, d*] = p[m*, n] v[n, d*]
//     one query      scores[m, n*] = q[m, d*] k[n, d*]    total[m, d*] = p[m, n*] v[n, d*]
//
// The first transposes q, once, and then reduces without crossing lanes. The second takes dot
// products, and wastes no lanes on absent queries. The costs in sweep.h decide.
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: staged operands and widened tiles.
/// Ensures: every shared tile and fragment has a layout. Each gemm's operands suit its cheapest
/// axis, if need be as transposed copies, and their rows hold whole vectors.
void orient_tiles(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
