// Running calls on CPU tensors on a GPU, which PyTorch need not know about.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "jit/device.h"
#include "support/plan.h"

namespace tlt::jit {

struct Offload {
  Device device;  ///< A real GPU.
};

/// Sets where this thread's CPU tensors go, and returns the previous setting.
std::optional<Offload> exchange_offload(const std::optional<Offload>& offload);

/// This thread's, marked as `offloaded`.
std::optional<Device> offload_device();

/// Stages the tensors of `kernels` to this thread's device, gives them to `launch`, which must use
/// the null stream, waits, and copies the results back.
void run_offloaded(std::span<const KernelPlan* const> kernels, const Arguments& arguments,
                   const std::function<void(const Arguments&)>& launch);

/// How long this thread's offloaded kernels took since it last asked, from launch to completion by
/// the host's clock. Copies do not count.
double take_offloaded_seconds();

}  // namespace tlt::jit
