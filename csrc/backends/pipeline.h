// Runs a back end's passes over one kernel. It verifies and shows the IR, so that no pass does.
#pragma once

#include <string>

#include "backends/compile.h"
#include "ir/verifier.h"
#include "passes/context.h"

namespace tlt {

struct Pipeline {
  Kernel kernel;
  Context context;
  const PassObserver& observer;
  Level level = Level::Tile;

  void run(const std::string& name, Pass pass);
  /// For the pass that leaves the kernel at the thread level.
  void lower(const std::string& name, Pass pass);
};

}  // namespace tlt
