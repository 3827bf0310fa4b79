// LLVM restructures a branch that holds another, and then keeps two copies of each register that
// they set. So the inner ones become selects:
//
//     if c { x[0] = f(x[0]) }  =>  let is_chosen = c; let chosen = f(x[0])
//                                  x[0] = is_chosen ? chosen : x[0]
#pragma once

#include "ir/program.h"

namespace tlt {

/// A branch stays if it does more than set registers, or if its values could do harm.
void flatten_branches(Block& block, Kernel& kernel);

}  // namespace tlt
