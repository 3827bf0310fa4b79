#include "runtime/staging.h"

#include <algorithm>
#include <bit>
#include <map>

#include "support/error.h"

namespace tlt::runtime {
namespace {

constexpr size_t kAlignment = 256;  // Of every allocation, in bytes.

struct Extent {
  size_t tensor;
  std::byte* begin;
  size_t bytes;
  bool written;
};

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

void run_staged(const GpuMemory& memory, std::span<const KernelPlan* const> kernels,
                const Arguments& host, const std::function<void(const Arguments&)>& run) {
  std::vector tensors(host.tensors.begin(), host.tensors.end());
  std::vector<Extent> extents;
  for (const auto& [index, written] : tensors_taken(kernels)) {
    if (const size_t bytes = bytes_spanned(tensors.at(index)); bytes > 0)
      extents.push_back({index, static_cast<std::byte*>(tensors[index].data), bytes, written});
  }
  for (TensorArgument& tensor : tensors) tensor.data = nullptr;

  std::vector<std::shared_ptr<void>> allocations;
  std::ranges::sort(extents, {}, &Extent::begin);
  for (auto first = extents.begin(), next = first; first != extents.end(); first = next) {
    std::byte* end = first->begin + first->bytes;
    for (; next != extents.end() && next->begin < end; ++next) {
      end = std::max(end, next->begin + next->bytes);
    }
    const size_t lead = std::bit_cast<uint64_t>(first->begin) % kAlignment;
    uint64_t copy = 0;
    memory.allocate(&copy, lead + (end - first->begin));
    allocations.emplace_back(nullptr, [&memory, copy](void*) { memory.release(copy); });
    memory.upload(copy + lead, first->begin, end - first->begin);
    for (const Extent& extent : std::span(first, next))
      tensors[extent.tensor].data =
          std::bit_cast<void*>(copy + lead + (extent.begin - first->begin));
  }
  run({tensors, host.scalars, host.processors});
  for (const auto& [tensor, begin, bytes, written] : extents) {
    if (written) memory.download(begin, std::bit_cast<uint64_t>(tensors[tensor].data), bytes);
  }
}

}  // namespace tlt::runtime
