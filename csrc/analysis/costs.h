// What one statement asks of a GPU's units, in the cycles of one processor:
//
//     gemm q, k -> s                        matrix 1024, shared 768
//     parallel i, j { p = exp2(s * c - m) } vector 256, special 1024
//
// It counts a thread's instructions from the layouts, so it needs a program that has them.
#pragma once

#include <array>
#include <string_view>

#include "ir/program.h"
#include "target/target.h"

namespace tlt {

/// `Special` computes exponentials and their kin. `Memory` is the path to the L2 cache.
enum Unit : uint8_t { kMatrix, kVector, kSpecial, kShared, kMemory };
inline constexpr std::array<std::string_view, 5> kUnitNames{"matrix", "vector", "special", "shared",
                                                            "memory"};
using Cycles = std::array<double, kUnitNames.size()>;

struct Cost {
  Cycles cycles{};     ///< For the whole block.
  double stall = 0;    ///< For which a warp can issue nothing, as in a branch or a shuffle.
  double latency = 0;  ///< From its end until its result can be used.

  void add(const Cost& other, double times = 1);
};

/// A branch with no `else` that only computes is taken to guard a rare case, such as a mask.
Cost cost_of(const Stmt& stmt, const Kernel& kernel, const Target& target);

}  // namespace tlt
