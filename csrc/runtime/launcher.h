// Loading compiled kernels and launching them, on each kind of device.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "support/plan.h"

namespace tlt::runtime {

/// Calls `work(context)` once for each of `workers` threads of a pool, and waits for all of them.
using RunOnThreads = void (*)(int workers, void (*work)(void* context), void* context);

/// Where a launch goes.
struct Queue {
  void* stream = nullptr;                 ///< On a GPU.
  RunOnThreads run_on_threads = nullptr;  ///< On the CPU. Without it the calling thread does all.
};

/// Launches a loaded kernel on `blocks` blocks, at least one. Thread-safe. On a GPU it does not
/// wait, leaves the thread's current device as it was, and can be captured in a graph.
using Launcher = std::function<void(int64_t blocks, const Arguments&, const Queue&)>;

struct Gpu {
  std::string name;          ///< Such as "NVIDIA H100 80GB HBM3".
  std::string architecture;  ///< Such as "sm_90a" or "gfx942".
  int processors = 0;        ///< SMs or compute units.
  std::string driver;        ///< The release and the path of the library that drives it.
};

// The first use of a GPU loads its driver; nothing does so earlier. Kernels may be loaded in any
// thread, and during a graph capture. `kernel` and `code` must outlive the launcher.

Gpu describe_cuda_gpu(int device);
Launcher load_cuda_kernel(const KernelPlan& kernel, const std::string& code, int device);

Gpu describe_hip_gpu(int device);
Launcher load_hip_kernel(const KernelPlan& kernel, const std::string& code, int device);

/// The names of the CPU targets that this processor can run, the fastest first.
std::vector<std::string> runnable_cpu_targets();
Launcher load_cpu_kernel(const KernelPlan& kernel, const std::string& code);

}  // namespace tlt::runtime
