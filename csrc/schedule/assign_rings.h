// Which copies the producer role takes over. The tile of each becomes a ring of slots: the producer
// fills them in turn, and the consumers acquire and release them in the same order.
#pragma once

#include <string>

#include "passes/context.h"

namespace tlt {

/// A copy qualifies if the copy engine can read its source, nothing else writes its tile, every
/// reader follows it in its own block, and the producer can work out by itself when it runs.
/// So do copies that fill a tile together, in order and in equal pieces of its rows.
/// Requires: `regularize`.
/// Ensures: such a tile has a panel layout and a depth. Its copy stands just before its first
/// reader, and a release just after its last. The report says why other copies were declined.
void assign_rings(Kernel& kernel, Context& context);

/// Gives a second slot to rings that have one, while shared memory lasts, so that the next tile's
/// operand loads during this tile. Run it once everything else has its memory.
void deepen_rings(Kernel& kernel, Context& context);

/// Why the copy engine cannot address a region of a global tensor, or nothing if it can.
std::string tensor_map_objection(const Buffer& tensor, const Region& region);

}  // namespace tlt
