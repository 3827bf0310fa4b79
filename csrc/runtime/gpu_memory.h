// A GPU's memory, straight from its runtime, for tensors that PyTorch did not put there.
#pragma once

#include <cstddef>
#include <memory>

namespace tlt::runtime {

/// Belongs to the thread that made it, whose current device it sets for as long as it lasts.
/// Copies and waits are on the null stream. Every failure is a UserError.
class GpuMemory {
 public:
  /// Of every allocation, in bytes.
  static constexpr size_t kAlignment = 256;

  /// Frees every allocation.
  virtual ~GpuMemory() = default;

  [[nodiscard]] virtual std::byte* allocate(size_t bytes) = 0;
  virtual void upload(std::byte* device, const std::byte* host, size_t bytes) = 0;
  virtual void download(std::byte* host, const std::byte* device, size_t bytes) = 0;
  /// Waits for the stream, and reports a kernel's fault.
  virtual void synchronize() = 0;
};

std::unique_ptr<GpuMemory> cuda_memory(int device);
std::unique_ptr<GpuMemory> hip_memory(int device);

}  // namespace tlt::runtime
