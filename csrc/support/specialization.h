// What is fixed when a tile program is compiled: its shape class.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace tlt {

/// What the compiler may assume about a tensor's place in memory. The default assumes nothing.
struct TensorClass {
  /// A dimension whose stride is 1, or -1.
  int8_t unit_dimension = -1;
  /// The address, and every stride but the unit one, is a multiple of 16 bytes.
  bool aligned = false;
  /// So is the size of the unit dimension: no 16-byte access straddles its end.
  bool whole_vectors = false;
  /// The last two strides are below kShortStrideBytes, so 32 bits reach all of a tile.
  bool short_strides = false;

  static constexpr int64_t kShortStrideBytes = int64_t{1} << 21;

  bool operator==(const TensorClass&) const = default;
};

struct Specialization {
  /// A value for each `const` of the program: an integer, 0 or 1 for a flag, or a DType's number.
  /// Naming a `dynamic` size here makes it static. A name that the program lacks is an error.
  std::vector<std::pair<std::string, int64_t>> constants;
  /// One for each tensor, in the program's order. Those left out take the default.
  std::vector<TensorClass> tensors;
};

}  // namespace tlt
