#pragma once

#include "passes/context.h"

namespace tlt::cpu {

/// A core copies one row at a time anyway:
///
///     copy x[index[$tile_row()] - $tile_row() +: 8,  =>  for row in 0 .. 8 {
///            0 +: 64] -> tile                              let place = index[row]
///                                                          copy x[place, 0 +: 64] -> tile[row, ..]
///                                                        }
///
/// Ensures: no gather remains.
void split_gathers(Kernel& kernel, Context& context);

}  // namespace tlt::cpu
