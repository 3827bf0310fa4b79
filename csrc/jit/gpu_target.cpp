#include "jit/gpu_target.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/system.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

/// Ten times the major number, plus the minor. Zero for a name that is not NVIDIA's.
int capability(const std::string& name) {
  return name.starts_with("sm_") ? std::atoi(&name[3]) : 0;
}

bool runs_on(const std::string& target, const std::string& architecture) {
  const int needed = capability(target);
  const int present = capability(architecture);
  return target == architecture ||
         (needed > 0 && needed / 10 == present / 10 && needed <= present && !target.ends_with('a'));
}

}  // namespace

const Target* target_for_gpu(const std::string& architecture, std::span<const Target> targets) {
  std::vector<const Target*> runnable;
  for (const Target& target : targets) {
    if (runs_on(target.name, architecture)) runnable.push_back(&target);
  }
  if (runnable.empty()) return nullptr;

  const std::optional<std::string> chosen = runtime::environment("TILELANG_TORCH_CUDA_TARGET");
  if (!chosen || capability(architecture) == 0) {
    return std::ranges::max(runnable, {}, [&](const Target* target) {
      return std::pair(target->name == architecture, capability(target->name));
    });
  }
  const auto found = std::ranges::find(runnable, *chosen, &Target::name);
  require(found != runnable.end(), "TILELANG_TORCH_CUDA_TARGET is '", *chosen, "', which an ",
          architecture, " card cannot run. Choose one of ",
          join(runnable, ", ", [](const Target* target) { return target->name; }),
          ", or unset it.");
  return *found;
}

}  // namespace tlt::jit
