// Copies of a call's host tensors in a GPU's memory, for tensors that PyTorch did not put there.
#pragma once

#include <functional>
#include <memory>

#include "support/plan.h"

namespace tlt::runtime {

/// A GPU's memory, straight from its runtime. It belongs to the thread that made it. Copies and
/// waits are on the null stream. Every failure is a UserError, except that `release` has none.
struct GpuMemory {
  std::shared_ptr<void> scope;  ///< Keeps the device current for that thread.
  std::function<void(uint64_t* address, size_t bytes)> allocate;
  std::function<void(uint64_t address)> release;
  std::function<void(uint64_t to, const void* from, size_t bytes)> upload;
  std::function<void(void* to, uint64_t from, size_t bytes)> download;
  std::function<void()> synchronize;  ///< Waits for the stream, and reports a kernel's fault.
};

GpuMemory cuda_memory(int device);
GpuMemory hip_memory(int device);

/// From the first element to the end of the last.
size_t bytes_spanned(const TensorArgument& tensor);

/// Uploads each tensor that one of `kernels` takes, calls `run`, and copies back those that they
/// write. Results go up too, since a kernel may write only a part. In the arguments of `run`, a
/// tensor that is empty or unused has null data.
///
/// A tensor travels as every byte from its first element to its last. It keeps its strides and its
/// address modulo 256, and so its class. Tensors that overlap share one copy.
void run_staged(const GpuMemory& memory, std::span<const KernelPlan* const> kernels,
                const Arguments& host, const std::function<void(const Arguments&)>& run);

}  // namespace tlt::runtime
