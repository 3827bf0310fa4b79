// What the report says of a loop whose instructions have been ordered.
#pragma once

#include <string>
#include <vector>

#include "backends/hip/order/placement.h"

namespace tlt {

/// The gemms that run late. Then the modelled step, its largest loss, and a timeline for each unit.
std::vector<std::string> describe(const StepGraph& graph, const Placement& placement,
                                  const Limits& limits, const Target& target);

}  // namespace tlt
