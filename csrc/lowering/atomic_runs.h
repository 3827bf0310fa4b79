// Hopper adds up to four neighbouring float32 to a tensor with one instruction:
//
//     y[i * 2] += a           y_run[0] = a; y_run[1] = b
//     y[i * 2 + 1] += b   =>  call $atomic_add_vector<2>(&y[i * 2], &y_run[0], ...)
#pragma once

#include "layout/standard.h"
#include "lowering/threads.h"

namespace tlt {

/// The widest run with which a thread can add to a region of memory.
Run atomic_run(const Buffer& memory, const Region& region, const Target& target);

/// Takes the body of a parallel loop, whose other loads and stores are still to be lowered.
Block with_atomic_runs(Block body, Threads& threads, const Expr& may_store);

}  // namespace tlt
