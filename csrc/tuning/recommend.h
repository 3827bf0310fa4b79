// Ranks a problem's configurations. It compiles and times nothing.
#pragma once

#include <vector>

#include "tuning/estimate.h"

namespace tlt {

struct Candidate {
  Configuration configuration;
  Estimate estimate;
};

/// The recommended one first, and those that do not fit last. If none fits, the smallest comes
/// first.
std::vector<Candidate> rank_configurations(const Task& task);

}  // namespace tlt
