// What a step of an AMD kernel costs, before there is any machine code.
//
// The workload's counts become one wave's instructions, each kind spread evenly among the MFMAs,
// and analysis/compute_unit.h prices that loop. It is the order that a scheduler aims for;
// dependences keep a compiled loop from quite reaching it.
#pragma once

#include "analysis/compute_unit.h"
#include "analysis/workload.h"
#include "tuning/problem.h"

namespace tlt {

/// For one block of `threads`, alone on its compute unit.
LoopPrice price_even_step(const Workload& workload, const Problem& problem, int threads,
                          const Target& target);

}  // namespace tlt
