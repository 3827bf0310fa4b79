// Keeping a call off a kernel that AMD's compiler has spilled.
//
// Whether it spills depends on the whole key, and not only on the problem: on an epilogue, a mask
// or a tensor's class. And a configuration decides more than its own program: the planners before
// it, and the sizes of the workspaces. So the rest of the call is first rehearsed, which allocates
// and launches nothing and shows the key. If that key's build has scratch, the next configuration
// of the shortlist is rehearsed.
//
// The outcome follows from the builds alone, so it is the same in any order of calls. Rejected
// builds are cached and bundled like any other, and a later process only reads them.
#pragma once

#include <functional>

#include "jit/executor.h"
#include "tuning/problem.h"

namespace tlt::jit {

/// The part of a call that depends on its configuration. It may run several times, and must have
/// no effect except through the executor that it is given.
using ConfiguredLaunch = std::function<void(const Configuration&, Executor&)>;

/// Runs `launch` on `executor` with the problem's configuration, or with a substitute if a
/// recommended one spills. If all do, it takes the first with at most twice the least scratch.
/// A configuration that is tuned or on trial always stands. With `std::cref`, nothing is allocated.
void launch_configured(const Problem& problem, Executor& executor, const ConfiguredLaunch& launch);

}  // namespace tlt::jit
