// A hand-written gather often skips the rows that a mask hides, and they keep what their slot held.
// A ring does the same if it has as many slots as the author's tile, so the loop becomes a copy:
//
//     fill tile, 0.0
//     for k in 0 .. n {
//       parallel i < 64, j < 512 {
//         if seen(k, i) { tile[k % 2, i, j] = x[row(k, i), j] }
//       }
//
//     =>  parallel i < 64, j < 512 { tile[k % 2, i, j] = x[PLACE, j] }     which is a gather
//
// PLACE is `row(k, i)` where that is seen. Otherwise it is -1 in the first lap, which gives the
// fill's zeros, and then `$kept_row<2>()`: the row is as this copy left it two steps ago.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: such a loop is a copy if nothing else writes its tile, every reader follows it in its
/// step, and a producer can do it.
void keep_rows(Kernel& kernel, Context& context);

/// Undoes what other passes chose, so it runs before loops are scheduled and after the last of
/// them. Requires: `assign_rings`. Ensures: a tile with kept rows is a ring of the author's slots.
/// Throws Unadaptable if it is no ring.
void pin_slots(Kernel& kernel, Context& context);

/// The slots that a copy's ring must have, or zero if it keeps no rows.
int kept_slots(const Copy& copy);

/// The place that stands for a kept row at the thread level. No other is below -1.
constexpr int64_t kKeptPlace = -2;
Region with_kept_places(Region source);

}  // namespace tlt
