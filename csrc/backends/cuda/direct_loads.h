// Loads that neither a producer nor a pipelined loop starts early. In the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Has cp.async do the loads that still pass through registers on their way to a shared tile:
///
///     copy k[..] -> k_staged    =>  copy k[..] -> k_tile via k_staged
///     copy k_staged -> k_tile
///
/// Requires: `schedule_loops`, which may rather start such a load a step early.
void skip_registers(Kernel& kernel, Context& context);

/// A vendor's compiler moves no load past a barrier or a gemm, so each would be waited for in turn.
///
/// Ensures: outside pipelined loops, copies by cp.async and the loads of small fragments stand as
/// early in their blocks as their operands allow.
void load_early(Kernel& kernel, Context& context);

/// Requires: `insert_barriers`.
/// Ensures: each thread waits for its part of such a copy before the barrier that publishes it.
void await_loads(Kernel& kernel, Context& context);

}  // namespace tlt
