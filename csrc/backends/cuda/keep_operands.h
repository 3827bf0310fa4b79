// ptxas 12.8 to 13.0 can take a wgmma for the last reader of its register operand, although the
// loop's next step multiplies the same value again. Here the weights get the queries' registers:
//
//     LDG   R88, ...                  the queries, loaded once
//   step:
//     HGMMA R24, R88, ...             scores = queries x keys
//     F2FP  R88, ...                  the weights
//     HGMMA R56, R88, ...             total += weights x values
//     BRA   step
//
// It does keep a value that an ordinary instruction reads later. So each operand that may be
// multiplied twice gets such a read, in code that never runs, where it is last needed:
//
//     for step {                            for step {
//       gemm queries, keys -> scores   =>     gemm queries, keys -> scores
//       ...                                   ...
//     }                                     }
//                                           call $keep_operand(&queries[0])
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
