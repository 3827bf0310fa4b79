// The host memory that a launch may touch: the tensors among its parameters.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/plan.h"

namespace tlt::simulator {

class GlobalMemory {
 public:
  GlobalMemory(const KernelPlan& kernel, const Arguments& arguments);

  /// Throws unless the bytes are aligned, and lie between some tensor's first and last element.
  void check_load(const void* pointer, uint32_t bytes) const;
  /// Throws unless the bytes are aligned, and are elements of a tensor that is marked as written.
  /// The gaps between a strided tensor's rows belong to somebody else.
  void check_store(const void* pointer, uint32_t bytes) const;

 private:
  struct Dimension {
    uint64_t size;
    uint64_t byte_stride;
  };
  struct Region {
    Region(int index, const TensorArgument& argument, bool is_written);
    [[nodiscard]] bool spans(uintptr_t address, uint32_t bytes) const;
    [[nodiscard]] bool holds(uintptr_t address, uint32_t bytes) const;

    int tensor;
    bool written;
    uintptr_t begin;
    uint64_t span;
    uint64_t run;                  // The tensor is made of contiguous runs of this many bytes,
    std::vector<Dimension> outer;  // placed by these dimensions, the widest stride first.
  };

  [[nodiscard]] std::string describe(uintptr_t address, uint32_t bytes) const;
  void check_alignment(uintptr_t address, uint32_t bytes) const;

  std::vector<Region> regions_;
};

}  // namespace tlt::simulator
