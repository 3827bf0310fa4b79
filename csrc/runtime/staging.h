// Copies of a call's host tensors in a GPU's memory.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/gpu_memory.h"
#include "support/plan.h"

namespace tlt::runtime {

/// From the first element to the end of the last.
size_t bytes_spanned(const TensorArgument& tensor);

/// A tensor travels as every byte from its first element to its last. It keeps its strides and its
/// address modulo GpuMemory::kAlignment, and so its class. Tensors that overlap share one copy.
class Staging {
 public:
  /// Uploads each tensor that one of `kernels` takes. That includes results, of which a kernel may
  /// write only a part. `memory` and `host` must outlive this object.
  Staging(GpuMemory& memory, std::span<const KernelPlan* const> kernels, const Arguments& host);

  /// The call's arguments on the GPU. A tensor that is empty or unused has null data.
  [[nodiscard]] Arguments arguments() const { return {tensors_, host_.scalars, host_.processors}; }

  /// Copies back the tensors that the kernels write.
  void download() const;

 private:
  struct Extent {
    size_t tensor;
    std::byte* begin;
    size_t bytes;
    bool written;
  };

  /// `extents` are in order of address, and together cover everything up to `end`.
  void upload_together(std::span<const Extent> extents, const std::byte* end);

  GpuMemory& memory_;
  const Arguments& host_;
  std::vector<TensorArgument> tensors_;
  std::vector<Extent> extents_;
};

}  // namespace tlt::runtime
