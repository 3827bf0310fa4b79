// The one lock of the process's tables, which a forked child can go on using.
#pragma once

#include <shared_mutex>

namespace tlt::jit {

/// Hold it only to look up or to insert. A fork waits for it, so the child's tables are whole.
std::shared_mutex& table_mutex();

/// Greater in a child than in its parent. A lock taken in an earlier generation is never released,
/// since a fork copies only the thread that calls it.
int process_generation();

}  // namespace tlt::jit
