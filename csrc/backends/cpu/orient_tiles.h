// Chooses the dimension along which each tile is contiguous, which is where its vectors lie.
//
// A gemm runs along m or along n. It needs c and one operand contiguous that way, and broadcasts
// the other from wherever it lies. In attention, with * on the contiguous dimension:
//
//     along the queries    scores[m*, n] = q[m*, d] k[n, d*]    total[m*, d] = p[m*, n] v[n, d*]
//     along the keys       scores[m, n*] = q[m, d*] k[n*, d]    total[m, d*] = p[m, n*] v[n, d*]
//
// The first transposes q and the result, once each, and reduces without crossing lanes. The second
// transposes every tile of k, but wastes no lanes on a single query. The costs in sweep.h decide.
#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// Requires: staged operands and widened tiles.
/// Ensures: every shared tile and fragment has a layout. Each gemm has an operand that is
/// contiguous the way c is, if need be a transposed copy, and the rows of both hold whole vectors.
void orient_tiles(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
