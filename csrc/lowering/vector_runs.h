// A thread's short unrolled loop over neighbouring elements moves them as vectors:
//
//     for j in 0 .. 8 unrolled {           call $load_global<8>(&x_run[0], &x[t * 8], ...)
//       y[t * 8 + j] = 2 * x[t * 8 + j]    for j in 0 .. 8 unrolled { y_run[j] = 2 * x_run[j] }
//     }                                =>  call $store_global<8>(&y[t * 8], &y_run[0], ...)
#pragma once

#include "lowering/threads.h"

namespace tlt {

/// Takes the body of a parallel loop, whose other loads and stores are still to be lowered.
Block with_vector_runs(Block body, Threads& threads, const Expr& may_store);

}  // namespace tlt
