// Arithmetic needs VGPRs, so an epilogue that took a whole accumulator out of the AGPRs at once
// would spill. Its loops are strip-mined, to an eighth of the registers at a time:
//
//     for r in 0 .. 256 { total[r] += bias[..] }        for r in 0 .. 32 { total[r] += bias[..] }
//     for v in 0 .. 32 { store 8 of total }        =>   for v in 0 .. 4 { store 8 of total }
//                                                       for r in 32 .. 64 ...
#pragma once

#include "lowering/threads.h"

namespace tlt {

/// Lowers a kernel's body. It slices the last statements, as far back as they work on each element
/// by itself, if their float32 fragments need more than half of the VGPRs.
Block lower_with_sliced_epilogue(const Block& body, Threads& threads, Context& context);

}  // namespace tlt
