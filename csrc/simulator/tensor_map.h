// The simulator's TMA descriptor: which bytes of a tensor go where in shared memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "simulator/prelude/services.h"
#include "support/plan.h"

namespace tlt::simulator {

class TensorMap {
 public:
  /// Sixteen bytes of a box, of which the first `bytes` are inside the tensor.
  struct Chunk {
    std::byte* global;
    uint32_t shared;
    uint32_t bytes;
  };

  /// Throws if cuTensorMapEncodeTiled would refuse the map.
  TensorMap(const ParameterPlan& parameter, const Arguments& arguments);

  /// Throws if tma_add does not take the tensor's type.
  [[nodiscard]] Element element_to_add() const;

  /// The whole box, swizzled. Throws if the copy is misaligned or has the wrong element type.
  [[nodiscard]] std::vector<Chunk> chunks(const TensorCopy& copy) const;

 private:
  void check_box() const;
  void check_tensor() const;

  int tensor_;
  DType dtype_;
  std::byte* base_;
  std::array<int, 4> box_;
  int swizzle_bytes_;
  std::array<int64_t, 4> sizes_{};
  std::array<int64_t, 4> byte_strides_{};
};

}  // namespace tlt::simulator
