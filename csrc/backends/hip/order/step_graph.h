// One step of a loop, as operations of a few instructions each and the edges that order them.
#pragma once

#include <string>
#include <vector>

#include "backends/hip/order/touches.h"
#include "backends/hip/order/work.h"

namespace tlt {

struct Dependence {
  int other = 0;
  int steps = 0;           ///< By which the later of the two works on a later step.
  bool is_fenced = false;  ///< It joins different waves, so a barrier must lie between the two.
  int latency = 0;         ///< The cycles until the earlier one's result can be used.
};

struct Operation {
  Block body;
  Work work{};
  Block pins{};  ///< Calls that keep LLVM from putting it off.
  /// Whether it may run for a step that never comes, since nothing then sees what it did.
  bool is_speculative = false;
  /// Whether it may run late in the first step, where it has nothing to work on. It then computes
  /// values that nothing keeps, or stores through an empty window.
  bool can_idle = false;
  std::vector<Cell>
      inputs{};  ///< The registers that it reads, of those that each step sets afresh.
  std::vector<Dependence> before{};
  std::vector<Dependence> after{};

  [[nodiscard]] bool multiplies() const { return count_of(work, Instruction::Kind::Matrix) > 0; }
};

/// Registers that one operation sets, and that the same operations use.
struct Value {
  int source = 0;
  double registers = 0;
  std::vector<Dependence> users{};
  bool is_accumulator = false;  ///< An MFMA sets it, or adds to it.
};

struct StepGraph {
  std::vector<Operation> operations;    ///< In the program's order, without its barriers.
  std::vector<int> barriers;            ///< The MFMAs that come before each of those.
  std::vector<std::vector<int>> gemms;  ///< Runs of MFMAs that add to one buffer.
  std::vector<Value> values;
  /// Calls that keep in AGPRs the large results that only MFMAs touch, if the wave has any.
  Block accumulators;
  int constant_registers = 0;  ///< That no step changes.
  Exprs constant_operands;     ///< Calls that would keep some of those in AGPRs.
};

/// What the code around a loop does with its buffers.
struct Surroundings {
  Names read;   ///< Anywhere outside the loop.
  Names reset;  ///< Those that keep nothing from one run of the loop for the next.
};

/// Requires: `straighten` and `rename_registers`.
StepGraph step_graph(const Block& body, const Surroundings& around, const Kernel& kernel,
                     const Target& target, WorkCounter& counter, bool has_agprs);

}  // namespace tlt
