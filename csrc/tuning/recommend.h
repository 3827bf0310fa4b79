// Ranks a problem's configurations. It compiles and times nothing.
#pragma once

#include <array>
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

/// A few configurations, to be tried in order. Copying one allocates nothing.
struct Shortlist {
  /// Bounds the compilations that one call can cause.
  static constexpr int kLongest = 4;

  std::array<Configuration, kLongest> configurations{};
  int count = 0;
};

/// The recommended configuration. On AMD, where releases of the vendor's compiler differ in what
/// they spill, its substitutes follow: the fastest tiles that each need fewer registers than the
/// one before.
Shortlist recommend(const Task& task);

}  // namespace tlt
