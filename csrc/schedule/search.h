// Modulo scheduling by local search. Picture the steps laid end to end: a move carries one large
// task past others, and pushes along whatever depends on it. A task that crosses the end of a step
// gains a lag, so one kind of move finds orders, prefetches and software pipelines alike:
//
//     qk softmax pv | qk softmax pv  =>  qk softmax | qk pv softmax
#pragma once

#include "schedule/loop_graph.h"

namespace tlt {

/// As the author wrote it, but for the streamed copies, whose slots fix their places.
Schedule program_order(const LoopGraph& graph);
Schedule with_early_fetches(const LoopGraph& graph);

struct Found {
  Schedule best;
  Schedule too_large;  ///< A faster one that needs too many registers, if any was met.
};

Found search(const LoopGraph& graph);

/// A legal one within the registers, however slow. Tests use it, since each must be right.
Schedule random_schedule(const LoopGraph& graph, int seed);

}  // namespace tlt
