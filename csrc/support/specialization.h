// What is fixed when a tile program is compiled: its shape class.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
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
  /// Tensors with one number above 0 may overlap, and the program writes at least one of them.
  int8_t memory = 0;
  /// Among those, tensors with one number have the same address, type, sizes and strides.
  int8_t view = 0;

  static constexpr int64_t kShortStrideBytes = int64_t{1} << 21;

  bool operator==(const TensorClass&) const = default;
};

/// Choices that change how a program runs, and never what it computes. A back end reads only those
/// that its hardware has, and reports one that a kernel gives it no way to honour.
struct Options {
  /// On Hopper, a gemm's left operand that stays the same through a loop is kept in registers.
  bool holds_operands = false;
  /// The neighbouring blocks, along the first and the second grid index, that share their loads.
  std::array<int8_t, 2> cluster{1, 1};
  int8_t occupancy = 1;       ///< Persistent blocks on each SM.
  int8_t waves_per_simd = 1;  ///< The fewest that AMD's register allocator must leave room for.
  int8_t matrix_size = 0;     ///< The rows of the preferred matrix instruction, or 0 to infer them.
  bool groups_by_die = true;  ///< Neighbouring tiles go to one die.
  /// How loops are scheduled. A frugal schedule counts on no help from the vendor's compiler in
  /// saving registers. Any other number seeds a random schedule, for tests.
  enum : int16_t { kFastest, kAsWritten, kFrugal };
  int16_t schedule = kFastest;
  int8_t margin = 0;      ///< Further registers that the passes leave to the vendor's compiler.
  bool optimizes = true;  ///< Otherwise only the passes run that a kernel cannot do without.
  /// On NVIDIA, the compiler does for the program what a tuner and its author do for a shipped one.
  bool adapts = false;

  bool operator==(const Options&) const = default;
};

/// Pairs of a program's `function` and the IR of a definition. Several for one apply in order.
using Definitions = std::vector<std::pair<std::string, std::string>>;

/// The values that a program allows for a `T.knob`.
struct KnobRange {
  std::string_view name;
  int least;
  int most;
};

struct Specialization {
  /// A value for each `const` of the program: an integer, 0 or 1 for a flag, or a DType's number.
  /// Naming a `dynamic` size here makes it static. A name that the program lacks is an error.
  std::vector<std::pair<std::string, int64_t>> constants;
  /// One for each tensor, in the program's order. Those left out take the default.
  std::vector<TensorClass> tensors;
  Options options{};
  Definitions functions{};
};

}  // namespace tlt
