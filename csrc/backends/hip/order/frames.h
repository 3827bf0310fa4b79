// The search for a loop's frame: first the order of its gemms, then the places of its barriers.
#pragma once

#include "backends/hip/order/placement.h"

namespace tlt {

/// The cheapest placement that a bounded search finds. Nothing if it finds none at all.
std::optional<Placement> best_placement(const StepGraph& graph, const Limits& limits);

/// For tests.
std::optional<Placement> random_placement(const StepGraph& graph, const Limits& limits, int seed);

}  // namespace tlt
