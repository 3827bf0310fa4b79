// Runs roles that wait for each other as coroutines of the whole block.
//
// Each role is cut into pieces at its waits, and a local says which piece is next:
//
//     if $role(1) {                 for round while moved[0] {
//       A                             moved[0] = false
//       call $until(ready)    =>      if next[0] == 0 { A, next[0] = 1, moved[0] = true }
//       B                             if next[0] == 1 && ready { B, next[0] = -1, moved[0] = true }
//     }                               ... the pieces of the other roles
//     if $role(2) { ... }           }
//
// That is one of the orders in which the hardware could have run them. A round in which no role
// moves ends the loop, and if one is unfinished then, the launch fails as a deadlock.
#pragma once

#include "passes/meaning/roles.h"

namespace tlt {

/// Requires: within a role, all threads take the same branches around each `$until`.
/// Ensures: no mark of a role and no `$until` remains.
Block take_turns(Block block, Kernel& kernel, const Roles& roles);

}  // namespace tlt
