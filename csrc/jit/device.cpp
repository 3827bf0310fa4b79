#include "jit/device.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "jit/once_map.h"
#include "jit/warming.h"
#include "runtime/launcher.h"
#include "runtime/system.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

thread_local const Target* simulated_target = nullptr;
thread_local std::optional<Device> offload;

std::string gpu_target_names() {
  std::vector<std::string> names;
  for (const Target& target : all_targets()) {
    if (target.platform != Platform::Cpu) names.push_back(cat(target.name, " (", target.card, ")"));
  }
  return join(names);
}

Device find_gpu(Platform platform, int index) {
  const runtime::Gpu gpu = platform == Platform::Cuda ? runtime::describe_cuda_gpu(index)
                                                      : runtime::describe_hip_gpu(index);
  const Target* target = target_for_gpu(gpu.architecture);
  if (target == nullptr) {
    fail("device cuda:", index, " is ", gpu.name, " (", gpu.architecture,
         "), which tilelang_torch does not support. Use one of ", gpu_target_names(),
         ", or move the tensors to the CPU.");
  }
  return {.target = target, .index = index, .processors = gpu.processors};
}

const Target& find_cpu_target() {
  const std::vector<std::string> runnable = runtime::runnable_cpu_targets();
  const std::string name = runtime::environment("TILELANG_TORCH_CPU_TARGET").value_or(runnable[0]);
  require(std::ranges::count(runnable, name) > 0, "TILELANG_TORCH_CPU_TARGET is '", name,
          "', which this processor cannot run. Choose one of ", join(runnable), ", or unset it.");
  return target_named(name);
}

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

Device gpu_device(Platform platform, int index) {
  static auto& cuda_devices = *new OnceMap<int, Device>;
  static auto& hip_devices = *new OnceMap<int, Device>;
  auto& devices = platform == Platform::Cuda ? cuda_devices : hip_devices;
  return devices.get(index, [&] { return find_gpu(platform, index); });
}

const Target& cpu_target() {
  static const Target& target = find_cpu_target();
  return target;
}

Device host_device(int threads) {
  if (const Warming* warming = current_warming()) return warming->device();
  if (simulated_target != nullptr) {
    Device device = flagship_device(*simulated_target);
    device.simulated = true;
    return device;
  }
  if (offload) return *offload;
  return {.target = &cpu_target(), .processors = threads};
}

Device flagship_device(const Target& target) {
  return {.target = &target, .processors = target.processors};
}

const Target* exchange_simulated_target(const Target* target) {
  if (target != nullptr && target->platform == Platform::Cpu) {
    fail("simulate: target is '", target->name, "', which is no GPU. Choose one of ",
         gpu_target_names(), ".");
  }
  return std::exchange(simulated_target, target);
}

std::optional<Device> exchange_offload(const std::optional<Device>& gpu) {
  const std::optional<Device> previous = std::exchange(offload, gpu);
  if (offload) offload->offloaded = true;
  return previous;
}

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
