// Which values differ from thread to thread, outside parallel loops.
#pragma once

#include "ir/program.h"
#include "ir/visit.h"

namespace tlt {

/// The thread's index, and the lets, loop indices and local buffers that can depend on it. Among
/// them is a local that leaves an iteration of a parallel loop, since each thread has its own.
Names divergent_names(const Kernel& kernel);

/// Whether a statement mentions one of them: a branch or a serial loop in its own expressions, and
/// any other statement anywhere.
bool diverges(const Stmt& stmt, const Names& divergent);

/// Throws a UserError if a branch or a loop on which warps can differ holds anything that needs
/// other warps: a barrier, a gemm, a copy, a handoff, or a reduction through shared memory.
/// Requires: the tile level of a GPU, after `spread_threads`.
void verify_convergence(const Kernel& kernel);

}  // namespace tlt
