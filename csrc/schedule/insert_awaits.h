// An asynchronous gemm is waited for as late as its effects allow:
//
//     gemm q, k_tile -> scores        in flight: qk
//     release k_tile                  put off until qk has finished
//     gemm p, v_tile -> total         in flight: qk, pv
//   + await 1; release k_tile         the next statement touches scores
//     parallel: scores = ...
//   + await 0                         the next statement writes p
//     parallel: p = scores
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `insert_barriers`.
/// Ensures: nothing touches the registers of a gemm in flight, and no release or barrier lets its
/// shared operands be overwritten. Gemms stay in flight from one iteration to the next only in a
/// loop that does nothing but accumulate.
void insert_awaits(Kernel& kernel, Context& context);

}  // namespace tlt
