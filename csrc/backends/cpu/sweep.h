// What a statement costs on the CPU, by the axis along which its vectors lie.
//
// A gemm, a copy, a reduce and a parallel loop all sweep some axes over some buffers. Vectors along
// one axis cost some cycles in any case, and more for each buffer that moves with that axis but is
// contiguous along another. The figures are rough: they only rank the choices.
#pragma once

#include <vector>

#include "ir/program.h"

namespace tlt::cpu {

struct Sweep {
  /// Stands for the contiguous dimension of a buffer that has none, and of one not yet laid out.
  static constexpr int kNone = -1;
  static constexpr int kUndecided = -2;

  struct Access {
    int buffer = 0;         ///< Its number in `inner_dimensions`.
    std::vector<int> axes;  ///< The axis with which each dimension moves, or kNone.
    double penalty = 0;     ///< Cycles lost where the vectors cross the buffer's rows.
  };
  struct Choice {
    int axis = 0;
    double cycles = 0;
  };

  std::vector<double> cycles;  ///< For each axis.
  std::vector<Access> accesses;

  /// The best axis, given each buffer's contiguous dimension. A tie goes to the later axis.
  [[nodiscard]] Choice cheapest(const std::vector<int>& inner) const;
};

/// The contiguous dimension of each of the kernel's buffers, and then of each tensor.
std::vector<int> inner_dimensions(const Kernel& kernel);

/// A gemm has axis K only where that holds whole vectors.
enum class GemmAxis : uint8_t { M, N, K };

/// Has no axes for any other kind of statement.
Sweep sweep_of(const Stmt& stmt, const Kernel& kernel, int lanes);

/// The best axis for a statement, with the layouts that its buffers have. For a gemm, it is one
/// that needs no operand transposed.
int cheapest_axis(const Stmt& stmt, const Kernel& kernel, int lanes);

}  // namespace tlt::cpu
