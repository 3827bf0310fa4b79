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
  /// Whether all warps of a block must reach whatever needs them all. It holds on a GPU, once code
  /// for single threads has become parallel loops.
  bool converges = false;

  void run(const std::string& name, Pass pass);
  /// For a pass without which the kernel would only be slower.
  void optimize(const std::string& name, Pass pass);
  /// For the pass that leaves the kernel at the thread level.
  void lower(const std::string& name, Pass pass);
};

}  // namespace tlt
