// Runs a back end's passes over one kernel. It verifies and shows the IR, so that no pass does.
#pragma once

#include <stdexcept>
#include <string>

#include "backends/compile.h"
#include "ir/verifier.h"
#include "passes/context.h"

namespace tlt {

/// What a pass throws if an earlier one's adaptation cannot be carried through. The kernel is then
/// compiled as it was written.
struct Unadaptable : std::runtime_error {
  Unadaptable(const Location& location, const std::string& why)
      : std::runtime_error(to_text(location) + "declined to adapt the kernel: " + why) {}
};

struct Pipeline {
  Kernel kernel;
  Context context;
  const PassObserver& observer;
  Level level = Level::Tile;
  /// Whether all warps of a block must reach whatever needs them all. It holds on a GPU, once code
  /// for single threads has become parallel loops.
  bool converges = false;
  /// What the kernel stores to. It is noted early, since a call's pointers do not say.
  Names written{};
  bool wants_library_math = false;  ///< See `library_math.h`.

  void run(const std::string& name, Pass pass);
  /// For a pass without which the kernel would only be slower.
  void optimize(const std::string& name, Pass pass);
  /// For such a pass that only `Options::adapts` asks for.
  void adapt(const std::string& name, Pass pass);
  /// For the pass that leaves the kernel at the thread level.
  void lower(const std::string& name, Pass pass);
};

/// The passes that leave a GPU's kernel in a few plain forms.
void settle_forms(Pipeline& pipeline);

/// The passes that both GPUs run to give fragments their layouts, and the savings that need those.
void distribute_fragments(Pipeline& pipeline);

// Each back end's list of passes, in its backend.cpp.
KernelPlan compile_for_cpu(Pipeline& pipeline);
KernelPlan compile_for_cuda(Pipeline& pipeline);
KernelPlan compile_for_hip(Pipeline& pipeline);

}  // namespace tlt
