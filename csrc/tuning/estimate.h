// A roofline with wave quantisation. docs/tuning.md gives the model, and how well it chooses.
//
// A step keeps several units busy at once, and lasts a little longer than the busiest. On AMD's
// cards tuning/even_step.h prices it instead. Tiles run in waves, one to a processor, and a last
// wave costs as much as a full one.
#pragma once

#include "analysis/workload.h"
#include "tuning/problem.h"

namespace tlt {

struct Estimate {
  double microseconds = 0;
  std::string_view limit;  ///< The busiest unit.
  double waves = 0;        ///< The tiles, over those that the device runs at once.
  int registers = 0;       ///< Of each thread.
  int64_t shared_bytes = 0;
  std::string_view objection;  ///< Why the configuration does not fit, unless it does.
};

Estimate estimate(const Workload& workload, const Configuration& configuration, const Task& task);

}  // namespace tlt
