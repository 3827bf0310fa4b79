#include "jit/launch.h"

#include "jit/build.h"
#include "jit/configurations.h"
#include "jit/disk_cache.h"
#include "jit/offload.h"
#include "jit/once_map.h"
#include "jit/simulation.h"
#include "runtime/library.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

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

DiskKey disk_key(const Program& program, const Specialization& specialization, const Device& device,
                 const runtime::Toolchain& toolchain) {
  const std::string_view compiler = runtime::own_build_id();
  invariant(!compiler.empty(), "the library was linked without --build-id");
  const std::string label =
      cat(program.name, "-", device.target->name, device.simulated ? "-simulated" : "");
  std::string text = cat(label, "\n", compiler, "\n", toolchain.identity, "\n");
  for (const auto& [name, value] : specialization.constants) text += cat(name, " = ", value, "\n");
  for (const auto& [unit_dimension, aligned, whole_vectors, short_strides] :
       specialization.tensors) {
    text +=
        cat("tensor ", unit_dimension, " ", aligned, " ", whole_vectors, " ", short_strides, "\n");
  }
  const auto& [holds, cluster, occupancy, waves, matrix_size, by_die] = specialization.options;
  text += cat("options ", holds, " ", join(cluster, " "), " ", occupancy, " ", waves, " ",
              matrix_size, " ", by_die, "\n");
  return {label, cat(text, program.ir)};
}

const Build& find_or_build(const Key& key, const Device& device) {
  static auto& builds = *new OnceMap<std::string, Build>;
  const Specialization specialization = key.specialization();
  const runtime::Toolchain toolchain = toolchain_for(device);
  const DiskKey on_disk = disk_key(*key.program, specialization, device, toolchain);
  return builds.get(on_disk.text, [&] {
    if (std::optional<Build> stored = read_from_disk(on_disk)) {
      ++counters().disk_hits;
      return std::move(*stored);
    }
    Build build = build_program(key.program->ir, specialization, device, toolchain);
    ++counters().compiles;
    write_to_disk(on_disk, build, toolchain.source_suffix);
    return build;
  });
}

std::vector<LoadedKernel> load(const Build& build, const Device& device) {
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

void launch_offloaded(const std::vector<LoadedKernel>& kernels, const Arguments& arguments) {
  std::vector<const KernelPlan*> plans;
  for (const LoadedKernel& kernel : kernels) plans.push_back(kernel.plan);
  run_offloaded(plans, arguments,
                [&](const Arguments& staged) { launch_in_order(kernels, staged, {}); });
}

}  // namespace

void launch(const Call& call, const Device& device, const runtime::Queue& queue) {
  const Trial::Until until =
      current_trial() != nullptr ? current_trial()->until : Trial::Until::Launched;
  if (until == Trial::Until::Chosen) return;
  static auto& loaded = *new OnceMap<LoadedKey, std::vector<LoadedKernel>, LoadedKey::Hash>;
  const std::vector<LoadedKernel>& kernels =
      loaded.get({call.key(), device.target, device.index, device.simulated},
                 [&] { return load(find_or_build(call.key(), device), device); });
  if (until == Trial::Until::Compiled) return;

  const Arguments arguments =
      call.arguments(device.simulated ? kSimulatedProcessors : device.processors);
  if (device.offloaded) return launch_offloaded(kernels, arguments);
  launch_in_order(kernels, arguments, queue);
}

Counters& counters() {
  static Counters totals;
  return totals;
}

}  // namespace tlt::jit
