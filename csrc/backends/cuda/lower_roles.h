// Lowers an NVIDIA kernel to the thread level. A producer becomes one more warpgroup, in which a
// single thread issues the TMA loads. It gives most of its registers to the consumers:
//
//     threads 256 { A } producer { B }  =>  threads 384 {
//                                             if 8 <= warp { call $shrink_registers<24>()  B }
//                                             else { call $grow_registers<240>()  A }
//                                           }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `insert_awaits`.
void lower_roles(Kernel& kernel, Context& context);

}  // namespace tlt
