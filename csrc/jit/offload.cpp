#include "jit/offload.h"

#include <chrono>
#include <utility>

#include "runtime/staging.h"

namespace tlt::jit {
namespace {

thread_local std::optional<Offload> current;
thread_local std::chrono::duration<double> kernel_time{};

}  // namespace

std::optional<Offload> exchange_offload(const std::optional<Offload>& offload) {
  return std::exchange(current, offload);
}

std::optional<Device> offload_device() {
  if (!current) return std::nullopt;
  Device device = current->device;
  device.offloaded = true;
  return device;
}

void run_offloaded(std::span<const KernelPlan* const> kernels, const Arguments& arguments,
                   const std::function<void(const Arguments&)>& launch) {
  const Device device = current.value().device;
  const auto memory = device.target->platform == Platform::Cuda ? runtime::cuda_memory(device.index)
                                                                : runtime::hip_memory(device.index);
  const runtime::Staging staging(*memory, kernels, arguments);
  memory->synchronize();  // An upload may return before its bytes arrive.
  const auto start = std::chrono::steady_clock::now();
  launch(staging.arguments());
  memory->synchronize();
  kernel_time += std::chrono::steady_clock::now() - start;
  staging.download();
}

double take_offloaded_seconds() { return std::exchange(kernel_time, {}).count(); }

}  // namespace tlt::jit
