// One algebra for where a tile's elements live, in registers and in shared memory.
//
// Write an index in a mixed radix, and send each digit to a hardware axis. Here a 4 x 4 tile lies
// on 8 lanes with 2 registers each:
//
//     rows:    (lane 4 @2)                         column 0   1    2    3
//     columns: (reg 2 @1) (lane 2 @1)       row 0   L0.r0 L0.r1 L1.r0 L1.r1
//                                           row 1   L2.r0 L2.r1 L3.r0 L3.r1
//                                           row 2   L4.r0 L4.r1 L5.r0 L5.r1
//                                           row 3   L6.r0 L6.r1 L7.r0 L7.r1
//
// Digits come least significant first. `(lane 4 @2)` is a digit with 4 values, each worth 2 lanes.
// Column 3 has the digits 1 and 1, so it lies in register 1, one lane along; row 2 adds 4 lanes.
//
// A fragment uses the axes reg, lane and warp. Threads that differ only where no digit looks hold
// the same elements: they are replicas. A shared tile uses the axis offset, and then one XOR
// swizzle. Extents need not be powers of two, and a layout may be larger than its tile.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace tlt {

enum class Axis : uint8_t { Register, Lane, Warp, Offset };

struct Digit {
  Axis axis = Axis::Register;
  int64_t extent = 1;
  int64_t stride = 1;

  bool operator==(const Digit&) const = default;
};

using Digits = std::vector<Digit>;

/// A position on each axis.
struct Place {
  std::array<int64_t, 4> along{};

  int64_t& operator[](Axis axis) { return along.at(static_cast<size_t>(axis)); }
  int64_t operator[](Axis axis) const { return along.at(static_cast<size_t>(axis)); }
  bool operator==(const Place&) const = default;
};

/// Permutes runs of `unit` elements: a run's number is XORed with (offset / period) % phases.
/// All three are powers of two. One phase means no swizzle.
struct Swizzle {
  int64_t unit = 1;
  int64_t period = 1;
  int64_t phases = 1;

  [[nodiscard]] int64_t apply(int64_t offset) const {
    return offset ^ (offset / period % phases * unit);
  }
  /// The distance after which the pattern repeats.
  [[nodiscard]] int64_t span() const { return period * phases; }
  bool operator==(const Swizzle&) const = default;
};

class Layout {
 public:
  Layout() = default;
  /// Drops digits of extent 1 and merges neighbours, so that equal maps compare equal.
  explicit Layout(std::vector<Digits> dimensions, Swizzle swizzle = {});

  /// Offsets for a dense tile. `order` lists its dimensions, fastest first.
  static Layout dense(const std::vector<int64_t>& shape, const std::vector<int>& order);

  [[nodiscard]] int rank() const { return static_cast<int>(dimensions_.size()); }
  [[nodiscard]] const Digits& digits(int dimension) const { return dimensions_.at(dimension); }
  [[nodiscard]] const Swizzle& swizzle() const { return swizzle_; }
  [[nodiscard]] int64_t extent(int dimension) const;
  /// One more than the largest position on `axis`: for Register, the registers of each thread.
  [[nodiscard]] int64_t size(Axis axis) const;

  /// Where an element lies (in the first replica), swizzle included.
  [[nodiscard]] Place place_of(const std::vector<int64_t>& index) const;
  /// Which element a thread's register holds.
  [[nodiscard]] std::vector<int64_t> index_at(const Place& place) const;

  /// The layout of a tile whose dimension i is our `dimensions[i]`, or has extent 1 for -1.
  /// It transposes, and it projects: the threads of a dropped dimension become replicas.
  [[nodiscard]] Layout select(const std::vector<int>& dimensions) const;
  /// The layout of the first `extent` indices of a dimension, which must end between digits.
  [[nodiscard]] Layout truncate(int dimension, int64_t extent) const;
  /// The same threads, renumbered so that `width` consecutive indices of a dimension, which must
  /// stay in one thread, lie in consecutive registers.
  [[nodiscard]] Layout with_vector(int dimension, int64_t width) const;
  [[nodiscard]] Layout with_swizzle(Swizzle swizzle) const { return Layout(dimensions_, swizzle); }

  /// Whether each thread holds the same elements in both, perhaps in other registers.
  [[nodiscard]] bool same_threads(const Layout& other) const;
  /// How many consecutive indices of a dimension, from 0, stay on `axis` alone. It counts no
  /// further than a digit whose extent is not a power of two.
  [[nodiscard]] int64_t run(int dimension, Axis axis) const;
  /// How many of those also lie at consecutive positions.
  [[nodiscard]] int64_t contiguous_run(int dimension, Axis axis) const;

  bool operator==(const Layout&) const = default;

 private:
  std::vector<Digits> dimensions_;
  Swizzle swizzle_;
};

/// Inserts `digit` so that it is worth `weight`, splitting the digit that lies across that point.
Digits insert_digit(const Digits& digits, int64_t weight, Digit digit);

/// Those of every dimension that lie on `axis`, by stride.
Digits digits_on(Axis axis, const Layout& layout);
/// The digits of `axis` that a layout ignores, out of `size` positions. They number the replicas.
Digits replica_digits(const Layout& layout, Axis axis, int64_t size);

std::string to_text(Axis axis);
/// Such as `{(lane 4 @2); (reg 2 @1) (lane 2 @1)}`.
std::string to_text(const Layout& layout);

}  // namespace tlt
