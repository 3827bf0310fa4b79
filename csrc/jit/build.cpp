#include "jit/build.h"

#include <algorithm>
#include <array>

#include "jit/simulation.h"
#include "support/text.h"

namespace tlt::jit {
namespace {

std::vector<std::string> cpu_flags(const Target& target) {
  std::vector<std::string> flags{"-std=c++17", "-O2", "-fPIC", "-shared"};
  flags.insert(flags.end(), target.compiler_flags.begin(), target.compiler_flags.end());
  return flags;
}

std::string describe(const runtime::Resources& resources) {
  std::string text =
      cat(resources.registers, " registers a thread, ", resources.scratch_bytes,
          " bytes of scratch, ", resources.shared_bytes, " bytes of shared memory\n");
  for (const std::string& warning : resources.warnings) text += cat("  warning: ", warning, "\n");
  return text;
}

/// A more modest schedule, for when the vendor's compiler runs out of registers. The scheduler
/// counts them only roughly.
struct Retreat {
  int16_t schedule;
  int8_t margin;
  std::string_view remedy;
};

bool makes_gemms_wait(const runtime::Resources& resources) {
  return std::ranges::any_of(resources.warnings, [](const std::string& warning) {
    return warning.find("serialized") != std::string::npos;
  });
}

/// Whether a second kernel is rid of the first one's worst fault.
bool cures(const std::optional<runtime::Resources>& second,
           const std::optional<runtime::Resources>& first) {
  return first && second && !makes_gemms_wait(*second) &&
         (second->scratch_bytes == 0 || makes_gemms_wait(*first));
}

/// In the order in which they are tried.
std::vector<Retreat> retreats_from(const KernelPlan& kernel, const runtime::Binary& binary,
                                   const Options& options, const Device& device) {
  constexpr int64_t kNearMiss = 64;  // Bytes of scratch. No schedule saves more on NVIDIA.
  constexpr std::string_view kFewer = "take one that needs fewer";
  const Retreat frugal{Options::kFrugal, 0, kFewer};
  const Retreat written{Options::kAsWritten, 0, "keep their written order"};
  const auto resources = resources_of(kernel, binary, device);
  if (!resources) return {};
  if (device.target->platform == Platform::Hip) {
    if (resources->scratch_bytes == 0) return {};
    return {{Options::kFastest, 6, kFewer}, {Options::kFastest, 14, kFewer}, frugal, written};
  }
  constexpr std::string_view kAlone = "run in fewer blocks at a time";
  if (options.adapts && kernel.occupancy > 1 &&
      (resources->scratch_bytes > kNearMiss || makes_gemms_wait(*resources)))
    return {{Options::kFastest, 32, kAlone}, {Options::kFastest, INT8_MAX, kAlone}};
  if (makes_gemms_wait(*resources)) return {frugal, written};
  if (resources->scratch_bytes > 0 && resources->scratch_bytes <= kNearMiss) return {frugal};
  return {};
}

}  // namespace

runtime::Toolchain toolchain_for(const Device& device) {
  const Target& target = *device.target;
  if (device.simulated) return runtime::host_toolchain(simulator::compiler_flags());
  if (target.platform == Platform::Cuda) return runtime::cuda_toolchain(target.name);
  if (target.platform == Platform::Hip) return runtime::hip_toolchain(target.name);
  return runtime::host_toolchain(cpu_flags(target));
}

Build build_program(std::string_view ir, const Specialization& specialization, const Device& device,
                    const runtime::Toolchain& toolchain, const PassObserver& observer) {
  Build build{.plan = compile_program(ir, specialization, *device.target, observer)};
  std::string& report = build.plan.report;
  if (!report.empty() && !report.ends_with('\n')) report += '\n';
  for (KernelPlan& kernel : build.plan.kernels) {
    runtime::Binary binary = toolchain.compile(
        device.simulated ? simulator::host_source(kernel, *device.target) : kernel.source.text());
    const bool may_retreat = specialization.options.schedule == Options::kFastest;
    std::string tried = kernel.source.text();
    for (const auto& [schedule, margin, remedy] :
         may_retreat ? retreats_from(kernel, binary, specialization.options, device)
                     : std::vector<Retreat>{}) {
      Specialization modest = specialization;
      modest.options.schedule = schedule;
      modest.options.margin = margin;
      KernelPlan other =
          compile_program(ir, modest, *device.target).kernels.at(build.binaries.size());
      if (other.source.text() == tried) continue;
      tried = other.source.text();
      runtime::Binary second = toolchain.compile(tried);
      if (!cures(resources_of(other, second, device), resources_of(kernel, binary, device)))
        continue;
      report += cat("declined the schedule of ", kernel.name, ": ", toolchain.name,
                    " finds too few registers for it, so its loops ", remedy, "\n");
      kernel = std::move(other);
      binary = std::move(second);
      break;
    }
    if (const auto resources = resources_of(kernel, binary, device))
      report += cat(kernel.name, " under ", toolchain.name, ": ", describe(*resources));
    build.binaries.push_back(std::move(binary));
  }
  return build;
}

std::optional<runtime::Resources> resources_of(const KernelPlan& kernel,
                                               const runtime::Binary& binary,
                                               const Device& device) {
  if (device.simulated || device.target->platform == Platform::Cpu) return std::nullopt;
  if (device.target->platform == Platform::Hip) return runtime::hip_resources(binary);
  std::optional<runtime::Resources> resources = runtime::cuda_resources(binary);
  if (resources) resources->shared_bytes += kernel.shared_bytes;
  return resources;
}

int64_t scratch_of(const Build& build, const Device& device) {
  int64_t most = 0;
  for (size_t i = 0; i < build.binaries.size(); ++i) {
    if (const auto resources = resources_of(build.plan.kernels[i], build.binaries[i], device))
      most = std::max(most, resources->scratch_bytes);
  }
  return most;
}

runtime::Launcher load_kernel(const KernelPlan& kernel, const runtime::Binary& binary,
                              const Device& device) {
  const Platform platform = device.target->platform;
  if (device.simulated) return load_simulated_kernel(kernel, binary.code, *device.target);
  if (platform == Platform::Cuda)
    return runtime::load_cuda_kernel(kernel, binary.code, device.index);
  if (platform == Platform::Hip) return runtime::load_hip_kernel(kernel, binary.code, device.index);
  return runtime::load_cpu_kernel(kernel, binary.code);
}

}  // namespace tlt::jit
