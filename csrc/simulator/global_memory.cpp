#include "simulator/global_memory.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "support/error.h"

namespace tlt::simulator {

GlobalMemory::Region::Region(int index, const TensorArgument& argument, bool is_written)
    : tensor(index),
      written(is_written),
      begin(reinterpret_cast<uintptr_t>(argument.data)),
      span(size_in_bytes(argument.dtype)),
      run(span) {
  std::vector<Dimension> dimensions;
  for (int d = 0; d < argument.rank; ++d) {
    const int64_t size = argument.sizes.at(d);
    const int64_t stride = argument.strides.at(d) * size_in_bytes(argument.dtype);
    if (size == 1 || stride == 0) continue;
    if (stride < 0) begin += (size - 1) * stride;
    dimensions.push_back({static_cast<uint64_t>(size), static_cast<uint64_t>(std::abs(stride))});
  }
  std::ranges::sort(dimensions, {}, &Dimension::byte_stride);
  for (const Dimension& dimension : dimensions) {
    // Where dimensions interleave or overlap, everything in their span counts as one run.
    const bool joins = dimension.byte_stride < span || dimension.byte_stride == run;
    span += (dimension.size - 1) * dimension.byte_stride;
    if (joins) {
      outer.clear();
      run = span;
    } else {
      outer.insert(outer.begin(), dimension);
    }
  }
}

bool GlobalMemory::Region::spans(uintptr_t address, uint32_t bytes) const {
  return address - begin < span && address - begin + bytes <= span;
}

bool GlobalMemory::Region::holds(uintptr_t address, uint32_t bytes) const {
  if (!spans(address, bytes)) return false;
  uint64_t offset = address - begin;
  for (const Dimension& dimension : outer) {
    if (offset / dimension.byte_stride >= dimension.size) return false;
    offset %= dimension.byte_stride;
  }
  return offset + bytes <= run;
}

GlobalMemory::GlobalMemory(const KernelPlan& kernel, const Arguments& arguments) {
  using Kind = ParameterPlan::Kind;
  for (const ParameterPlan& parameter : kernel.parameters) {
    if (parameter.kind != Kind::Pointer && parameter.kind != Kind::TensorMap) continue;
    const TensorArgument& tensor = arguments.tensors[parameter.index];
    if (tensor.data == nullptr || tensor.is_empty()) continue;
    regions_.emplace_back(parameter.index, tensor, parameter.written);
  }
}

void GlobalMemory::check_load(const void* pointer, uint32_t bytes) const {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  check_alignment(address, bytes);
  for (const Region& region : regions_) {
    if (region.spans(address, bytes)) return;
  }
  fail("out of bounds: a load of ", describe(address, bytes));
}

void GlobalMemory::check_store(const void* pointer, uint32_t bytes) const {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  check_alignment(address, bytes);
  for (const Region& region : regions_) {
    if (region.written && region.holds(address, bytes)) return;
  }
  for (const Region& region : regions_) {
    require(!region.holds(address, bytes), "a store to tensor ", region.tensor,
            ", which is not marked as written");
  }
  fail("out of bounds: a store of ", describe(address, bytes));
}

void GlobalMemory::check_alignment(uintptr_t address, uint32_t bytes) const {
  if ((address & (std::bit_ceil(bytes) - 1)) != 0) fail("misaligned: ", describe(address, bytes));
}

std::string GlobalMemory::describe(uintptr_t address, uint32_t bytes) const {
  if (regions_.empty()) return cat(bytes, " bytes, where every tensor is empty");
  const Region& nearest = *std::ranges::min_element(regions_, {}, [&](const Region& region) {
    if (address < region.begin) return region.begin - address;
    return address - std::min(address, region.begin + region.span - 1);
  });
  return cat(bytes, " bytes at byte ", static_cast<int64_t>(address - nearest.begin), " of tensor ",
             nearest.tensor, ", which spans ", nearest.span, " bytes",
             nearest.outer.empty() ? "" : cat(" in rows of ", nearest.run));
}

}  // namespace tlt::simulator
