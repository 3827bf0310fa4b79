// Works around ptxas 12.8 to 13.0, which can free a wgmma's register operand although the loop's
// next step multiplies it again: attention's weights then overwrite its queries. ptxas does keep a
// value that an ordinary instruction reads later, so such an operand gets a read that never runs:
//
//     for step in 0 .. n { gemm q, k -> s }  =>  for step in 0 .. n { gemm q, k -> s }
//                                                call $keep_operand<64>(&q[0])
//
// The read also stops ptxas before 13.3 from merging an operand with the registers that it was
// copied from, which may be overwritten while the gemm is in flight.
// tests/support/wgmma_operands.py looks for both faults in the machine code.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `insert_awaits`.
/// Ensures: each register operand of an asynchronous gemm is read by `keep_operand` after the gemm,
/// with no write in between, unless every such gemm gets a value that was just loaded or converted.
/// Those are exempt because a read in a hot loop costs up to 15% of attention's speed.
void keep_operands(Kernel& kernel, Context& context);

}  // namespace tlt
