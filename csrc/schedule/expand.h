// Writes a schedule out as a prologue, a steady loop and an epilogue:
//
//     row                  lag          prologue      steady step j    epilogue
//     copy k -> k_tile      0           copy k 0      copy k j
//     gemm q k -> scores    0           gemm qk 0     gemm qk j
//     copy v -> v_tile      1                         copy v j-1       copy v n-1
//     gemm p v -> total     1                         gemm pv j-1      gemm pv n-1
//     softmax -> p          0           softmax 0     softmax j
#pragma once

#include "schedule/loop_graph.h"

namespace tlt {

/// A row with lag -n also runs for n steps past the loop's end.
Block expand(For loop, const LoopGraph& graph, const Schedule& schedule, Kernel& kernel);

}  // namespace tlt
