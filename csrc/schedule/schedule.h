// Software pipelining. A schedule is a table with one row for each statement of a loop's body.
//
//     statement            lag          prologue      steady step j    epilogue
//     copy k -> k_tile      0           copy k 0      copy k j
//     gemm q k -> scores    0           gemm qk 0     gemm qk j
//     copy v -> v_tile      1                         copy v j-1       copy v n-1
//     gemm p v -> total     1                         gemm pv j-1      gemm pv n-1
//     softmax -> p          0           softmax 0     softmax j
//
// Rows run in the table's order. In step j, a row with lag 1 does the work of step j - 1, and one
// with lag -1 that of step j + 1. A target's policy fills in the table; `pipeline_loops` checks it
// against the dataflow graph and expands it. Roles and ring depths come from `assign_rings`, and
// barriers and waits are derived afterwards.
#pragma once

#include <vector>

#include "passes/context.h"

namespace tlt {

struct Row {
  size_t statement = 0;
  /// A row with lag -n also runs for n steps past the loop's end, so it may only load.
  int lag = 0;
};

using Schedule = std::vector<Row>;

/// Changes a schedule, which starts in program order with no lags.
using Policy = void (*)(Schedule& schedule, const Block& body, const Kernel& kernel);

/// Applies each policy to each pipelined loop, unless that would break a dependence, in which case
/// the report names it.
void pipeline_loops(Kernel& kernel, Context& context, const std::vector<Policy>& policies);

}  // namespace tlt
