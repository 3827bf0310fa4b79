// What the compile report says of a loop's schedule. docs/scheduling.md shows an example.
#pragma once

#include <string>

#include "schedule/loop_graph.h"

namespace tlt {

/// Such as "gemm into `scores` (attention.py:215)".
std::string name_of(const Task& task);

/// The predicted step, its bound and what sets the difference, and then a timeline for each unit.
std::string explain(const LoopGraph& graph, const Schedule& schedule);

}  // namespace tlt
