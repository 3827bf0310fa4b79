// Gives each operation of a step its place between the MFMAs.
//
// A frame fixes the order of the MFMAs and the barriers. Before each of them lies a gap, in which
// the wave can issue other instructions while the MFMA before it runs:
//
//     gap      0          1            2           3
//     frame    .. mfma    .. mfma      .. barrier  .. mfma
//     placed   exp, add   read, fma    write
//
// An operation's time is its gap, plus the number of gaps for each step by which it runs late. A
// negative time runs early. So one number says both where it stands and which step it works on.
#pragma once

#include <optional>
#include <random>
#include <vector>

#include "backends/hip/order/step_graph.h"

namespace tlt {

struct Frame {
  struct Gemm {
    int number = 0;
    int lag = 0;

    auto operator<=>(const Gemm&) const = default;
  };

  std::vector<Gemm> gemms;
  /// The MFMAs that come before each barrier, in rising order. Without this, a fenced edge is taken
  /// to cost time alone, which compares orders of the gemms before their barriers are known.
  std::optional<std::vector<int>> barriers;

  auto operator<=>(const Frame&) const = default;
};

struct Limits {
  UnitTimings timings;
  int waves = 1;  ///< On a SIMD.
  int registers = 0;
  int agprs = 0;  ///< Beside those. If there are any, they hold the MFMAs' results.
  int least_lag = 0;
  int most_lag = 0;
  int ripe_after = 1;
  double thrift = 1;       ///< How much a register counts against a cycle.
  double evenness = 0.15;  ///< The cost of the square of a gap's load, over its room.
  double haste = 0.3;      ///< The cost of each cycle by which a result is used too soon.

  /// Where nothing hides a wait's turn, one for LDS also covers every read that came
  /// before the last `ripe_after` MFMAs.
  [[nodiscard]] bool joins_waits() const { return !timings.matrix_overlaps; }
};

inline constexpr double kSpilledRegister = 60;  ///< What it costs in each step, in cycles.

struct Placement {
  static constexpr int kBarrier = -1;

  std::vector<int> anchors;  ///< The operation that ends each gap, or kBarrier.
  std::vector<int> times;
  int registers = 0;  ///< The most that are live at once, without the AGPRs.
  /// If more than 1, a wave's priority falls through that many levels from one barrier to the next.
  /// The wave that lags then goes first, and those of a SIMD reach the barrier together.
  int priorities = 1;
  double cost = 0;  ///< Roughly the cycles of a step. It only ranks placements.

  [[nodiscard]] int lag_of(int operation) const;
  /// The priority that a wave takes after an operation, if it changes there.
  [[nodiscard]] std::optional<int> priority_after(int operation) const;
  /// Whether the first step is copied ahead of the loop, for late operations that cannot idle.
  [[nodiscard]] bool needs_copy(const StepGraph& graph) const;
  /// The operations and the barriers as they stand in the loop.
  [[nodiscard]] std::vector<int> order() const;
};

/// Nothing if the frame contradicts the graph. More `sweeps` give a better placement.
std::optional<Placement> place(const StepGraph& graph, const Frame& frame, const Limits& limits,
                               int sweeps);

/// Any placement that keeps the edges, for tests.
std::optional<Placement> place_at_random(const StepGraph& graph, const Frame& frame,
                                         const Limits& limits, std::minstd_rand& draw);

}  // namespace tlt
