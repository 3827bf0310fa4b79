// Prices a schedule by playing a few steps of it, as one warp would run them alone.
//
// A warp issues its tasks in order, and each waits for its operands and its units. Gemms and copies
// finish in the background. The other warps of its scheduler run the same tasks, so they fill only
// some of its gaps: a step lasts longer than the warp's own path, and than any unit's load.
#pragma once

#include "schedule/loop_graph.h"

namespace tlt {

/// When a task has its units, in cycles from the start of its step.
struct Span {
  size_t task = 0;
  double start = 0;
  double end = 0;
  double waited = 0;
  /// The task that it waited for, and the buffer if that is why. Null for a barrier.
  const Task* cause = nullptr;
  const Edge* edge = nullptr;
};

/// The cycles of one warp's step. `spans`, if given, gets a step's tasks.
double play(const LoopGraph& graph, const Schedule& schedule, std::vector<Span>* spans = nullptr);

/// Each unit's cycles in a step. The largest is the bound that no schedule can beat.
Cycles loads_of(const LoopGraph& graph);

/// The cycles of a step, with all of the block's warps.
double predicted_cycles(const LoopGraph& graph, const Schedule& schedule);

/// The most that a thread's fragments take at one time.
int registers_of(const LoopGraph& graph, const Schedule& schedule);

}  // namespace tlt
