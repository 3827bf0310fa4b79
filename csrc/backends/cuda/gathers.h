// A gather into a ring. TMA would take a box for each row, which is too slow, so the producer's
// whole warpgroup copies 16 bytes a thread by cp.async. Neighbouring threads take one row of a
// panel, and go on to that row of the other panels.
#pragma once

#include "ir/visit.h"
#include "lowering/threads.h"

namespace tlt {

/// The rings' tiles that are gathered. Requires: `split_roles`.
Names gathered_tiles(const Kernel& kernel);

/// Runs a block in one thread of the producer's first warp.
Block in_one_producer(Block block, const Threads& threads);

struct Gather {
  Block look_ups;  ///< These need no slot yet.
  Block copies;
};

Gather lower_gather(const Copy& copy, const Expr& slot, Threads& threads);

}  // namespace tlt
