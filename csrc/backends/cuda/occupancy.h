// What a tuner decides for a shipped program, decided for a user's. In the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// TMA takes tiles of two dimensions, so a short vector that a loop loads becomes a row:
///
///     copy lse[h, n +: 64] -> tile    =>    copy lse[h +: 1, n +: 64] -> tile
///
/// Ensures: it is so in a kernel with gemms, if TMA can read the vector and only copies use it.
void load_as_rows(Kernel& kernel, Context& context);

/// Whether a producer has anything to overlap its loads with. Otherwise more blocks do better.
bool wants_producer(const Kernel& kernel);

/// One warpgroup leaves a processor idle whenever it waits, so small blocks must share one.
///
/// Requires: `lay_out_shared`.
/// Ensures: `options.occupancy` is the most blocks whose registers and tiles fit, with two slots in
/// each ring if the grid is static. Later passes spend only the shared memory that this leaves.
void choose_occupancy(Kernel& kernel, Context& context);

/// Ensures: a pipelined loop whose threads load its tiles has up to four stages, if that leaves
/// room for as many blocks as the registers do.
void lengthen_streams(Kernel& kernel, Context& context);

/// Ensures: the rings of a loop with short steps have as many slots as hide a load's latency,
/// while shared memory lasts.
void lengthen_rings(Kernel& kernel, Context& context);

/// Ensures: the blocks of a large product with no order of its own start in bands, so that those
/// which run together share their operands in the L2 cache.
void band_products(Kernel& kernel, Context& context);

}  // namespace tlt
