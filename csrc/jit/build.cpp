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

constexpr std::array kRetreats{std::pair{Options::kFrugal, "take one that needs fewer"},
                               std::pair{Options::kAsWritten, "keep their written order"}};

/// ptxas then makes every gemm wait, and LLVM spills.
bool lacks_registers(const KernelPlan& kernel, const runtime::Binary& binary,
                     const Device& device) {
  const auto resources = resources_of(kernel, binary, device);
  if (resources && device.target->platform == Platform::Hip) return resources->scratch_bytes > 0;
  return resources && std::ranges::any_of(resources->warnings, [](const std::string& warning) {
           return warning.find("serialized") != std::string::npos;
         });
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
    // The scheduler counts registers only roughly.
    for (const auto& [schedule, remedy] : kRetreats) {
      if (specialization.options.schedule != Options::kFastest ||
          !lacks_registers(kernel, binary, device))
        break;
      // On AMD a smaller tile (spills.h) is faster than the written order.
      if (schedule == Options::kAsWritten && device.target->platform == Platform::Hip) break;
      Specialization modest = specialization;
      modest.options.schedule = schedule;
      KernelPlan other =
          compile_program(ir, modest, *device.target).kernels.at(build.binaries.size());
      if (other.source.text() == kernel.source.text()) continue;
      runtime::Binary second = toolchain.compile(other.source.text());
      if (lacks_registers(other, second, device)) continue;
      report += cat("declined the schedule of ", kernel.name, ": ", toolchain.name,
                    " finds too few registers for it, so its loops ", remedy, "\n");
      kernel = std::move(other);
      binary = std::move(second);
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
