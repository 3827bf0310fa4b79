// Code for single threads is a parallel loop over the block's threads:
//
//     let row = thread // 4                  parallel t < 128 { row[0] = t // 4 }
//     tile[thread] = x[row]            =>    parallel t < 128 { tile[t] = x[row[0]] }
//     y[block] = tile[0]                     y[block] = tile[0]
//
// Barriers then fall between the loops as they do between any statements, and a CPU, where each
// thread's own variables become arrays, runs the loops in turn.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `hoist_conditions`.
/// Ensures: outside parallel loops, all threads compute the same values and take the same branches.
/// Throws a UserError if what needs the whole block stands under a divergent branch.
void spread_threads(Kernel& kernel, Context& context);

}  // namespace tlt
