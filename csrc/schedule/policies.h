// The ways of filling in a schedule. A back end lists those that suit its hardware.
#pragma once

#include "schedule/schedule.h"

namespace tlt {

/// Prefetches a tile into its staging registers a step early, as soon as they are free, so that the
/// gemms hide the latency of global memory. A second load of the same tile hits the cache, so it
/// starts later, just before its tile's gemm, and takes registers for less time.
void fetch_early(Schedule& schedule, const Block& body, const Kernel& kernel);

/// A tile that is `ahead` is copied that many steps early, once the step's barrier has freed a
/// slot.
void copy_ahead(Schedule& schedule, const Block& body, const Kernel& kernel);

/// In a loop that only accumulates, the last gemm slice runs a step late, at the start. Its
/// operands are in registers by then, so it hides the refill of shared memory and both barriers.
void finish_late(Schedule& schedule, const Block& body, const Kernel& kernel);

/// Of two asynchronous gemms, one that ends the body and only accumulates runs a step late, right
/// after the other. What lies between them, such as a softmax, then overlaps it.
void accumulate_late(Schedule& schedule, const Block& body, const Kernel& kernel);

}  // namespace tlt
