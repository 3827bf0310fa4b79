// The configurations that a target offers for a problem: its tile shapes, times its own knobs.
// Whether one fits the registers and the shared memory is for tuning/estimate.h to say.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "target/target.h"
#include "tuning/problem.h"

namespace tlt {

/// A configuration as users see it: only the fields that the target honours for the operation.
using Settings = std::vector<std::pair<std::string, int>>;

/// Among equals, the earlier is the safer.
std::vector<Configuration> list_configurations(const Problem& problem, const Target& target,
                                               int processors);

Settings settings_of(const Configuration& configuration, const Problem& problem,
                     const Target& target);

/// Throws a UserError that starts with the name of a field that is missing, foreign or out of
/// range.
Configuration configuration_from(const Settings& settings, const Problem& problem,
                                 const Target& target);

/// Whether to compute a product's transpose, and so to pose it with m and n exchanged.
bool prefers_transpose(const Problem& problem, const Target& target);

}  // namespace tlt
