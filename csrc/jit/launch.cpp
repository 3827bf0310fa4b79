#include "jit/launch.h"

#include <chrono>
#include <utility>

#include "jit/configurations.h"
#include "jit/find_build.h"
#include "jit/once_map.h"
#include "jit/simulation.h"
#include "jit/warming.h"
#include "runtime/staging.h"

namespace tlt::jit {
namespace {

thread_local std::chrono::duration<double> offloaded_time{};

struct LoadedKey {
  Key key;
  const Target* target;
  int device_index;
  bool simulated;

  bool operator==(const LoadedKey&) const = default;
  struct Hash {
    size_t operator()(const LoadedKey& loaded) const {
      return loaded.key.hash() + loaded.device_index;
    }
  };
};

struct LoadedKernel {
  const KernelPlan* plan;
  runtime::Launcher launcher;
};

std::vector<LoadedKernel> load(const Key& key, const Device& device) {
  const Build& build = find_build(key, device);
  std::vector<LoadedKernel> kernels;
  for (size_t i = 0; i < build.binaries.size(); ++i) {
    const KernelPlan& plan = build.plan.kernels[i];
    kernels.push_back({&plan, load_kernel(plan, build.binaries[i], device)});
  }
  return kernels;
}

void launch_in_order(const std::vector<LoadedKernel>& kernels, const Arguments& arguments,
                     const runtime::Queue& queue) {
  for (const LoadedKernel& kernel : kernels) {
    const int64_t blocks = kernel.plan->blocks.evaluate(arguments);
    if (blocks <= 0) continue;
    kernel.launcher(blocks, arguments, queue);
    counters().launches.fetch_add(1, std::memory_order_relaxed);
  }
}

/// Stages the tensors to the GPU, launches on the null stream, waits, and copies the results back.
void launch_offloaded(const std::vector<LoadedKernel>& kernels, const Arguments& arguments,
                      const Device& device) {
  std::vector<const KernelPlan*> plans;
  for (const LoadedKernel& kernel : kernels) plans.push_back(kernel.plan);
  const auto memory = device.target->platform == Platform::Cuda ? runtime::cuda_memory(device.index)
                                                                : runtime::hip_memory(device.index);
  runtime::run_staged(memory, plans, arguments, [&](const Arguments& staged) {
    memory.synchronize();  // An upload may return before its bytes arrive.
    const auto start = std::chrono::steady_clock::now();
    launch_in_order(kernels, staged, {});
    memory.synchronize();
    offloaded_time += std::chrono::steady_clock::now() - start;
  });
}

}  // namespace

void launch(const Call& call, const Device& device, const runtime::Queue& queue) {
  const Trial::Until until =
      current_trial() != nullptr ? current_trial()->until : Trial::Until::Launched;
  if (until == Trial::Until::Chosen) return;
  if (device.absent) return current_warming()->note(call.key());
  static auto& loaded = *new OnceMap<LoadedKey, std::vector<LoadedKernel>, LoadedKey::Hash>;
  const std::vector<LoadedKernel>& kernels =
      loaded.get({call.key(), device.target, device.index, device.simulated},
                 [&] { return load(call.key(), device); });
  if (until == Trial::Until::Compiled) return;

  const Arguments arguments =
      call.arguments(device.simulated ? kSimulatedProcessors : device.processors);
  if (device.offloaded) return launch_offloaded(kernels, arguments, device);
  launch_in_order(kernels, arguments, queue);
}

double take_offloaded_seconds() { return std::exchange(offloaded_time, {}).count(); }

Counters& counters() {
  static Counters totals;
  return totals;
}

}  // namespace tlt::jit
