#include "runtime/staging.h"

#include <algorithm>
#include <map>

#include "support/error.h"

namespace tlt::runtime {
namespace {

/// The index of each tensor that a kernel takes, and whether any writes it.
std::map<size_t, bool> tensors_taken(std::span<const KernelPlan* const> kernels) {
  using Kind = ParameterPlan::Kind;
  std::map<size_t, bool> taken;
  for (const KernelPlan* kernel : kernels) {
    for (const ParameterPlan& parameter : kernel->parameters) {
      if (parameter.kind == Kind::Pointer || parameter.kind == Kind::TensorMap) {
        taken[parameter.index] |= parameter.written;
      }
    }
  }
  return taken;
}

}  // namespace

size_t bytes_spanned(const TensorArgument& tensor) {
  if (tensor.data == nullptr) return 0;
  int64_t last = 0;
  for (int dimension = 0; dimension < tensor.rank; ++dimension) {
    if (tensor.sizes[dimension] == 0) return 0;
    invariant(tensor.strides[dimension] >= 0, "a tensor has a negative stride");
    last += (tensor.sizes[dimension] - 1) * tensor.strides[dimension];
  }
  return (last + 1) * size_in_bytes(tensor.dtype);
}

Staging::Staging(GpuMemory& memory, std::span<const KernelPlan* const> kernels,
                 const Arguments& host)
    : memory_(memory), host_(host), tensors_(host.tensors.begin(), host.tensors.end()) {
  for (const auto& [index, written] : tensors_taken(kernels)) {
    const TensorArgument& tensor = tensors_.at(index);
    if (const size_t bytes = bytes_spanned(tensor); bytes > 0) {
      extents_.push_back({index, static_cast<std::byte*>(tensor.data), bytes, written});
    }
  }
  for (TensorArgument& tensor : tensors_) tensor.data = nullptr;

  std::ranges::sort(extents_, {}, &Extent::begin);
  for (auto first = extents_.begin(), next = first; first != extents_.end(); first = next) {
    std::byte* end = first->begin + first->bytes;
    for (; next != extents_.end() && next->begin < end; ++next) {
      end = std::max(end, next->begin + next->bytes);
    }
    upload_together({first, next}, end);
  }
}

void Staging::upload_together(std::span<const Extent> extents, const std::byte* end) {
  const std::byte* begin = extents.front().begin;
  const size_t bytes = end - begin;
  const size_t lead = reinterpret_cast<uintptr_t>(begin) % GpuMemory::kAlignment;
  std::byte* copy = memory_.allocate(lead + bytes) + lead;
  memory_.upload(copy, begin, bytes);
  for (const Extent& extent : extents) tensors_[extent.tensor].data = copy + (extent.begin - begin);
}

void Staging::download() const {
  for (const auto& [tensor, begin, bytes, written] : extents_) {
    if (written) memory_.download(begin, static_cast<std::byte*>(tensors_[tensor].data), bytes);
  }
}

}  // namespace tlt::runtime
