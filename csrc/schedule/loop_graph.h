// A pipelined loop as the scheduler sees it: tasks with costs, and the dependences between them.
//
//     0  copy k -> k_tile          0 -> 1 on k_tile
//     1  gemm q, k_tile -> s       1 -> 2 on s, and 2 -> 1 a step later, since that overwrites s
//     2  parallel { p = f(s) }
//
// No buffer is renamed, so every order that keeps the edges gives the program's own results.
#pragma once

#include <string>
#include <vector>

#include "analysis/costs.h"
#include "passes/context.h"

namespace tlt {

/// One bit for each of the loop's fragments, or for each of its shared tiles.
using Bits = uint64_t;

struct Edge {
  size_t from = 0;
  size_t to = 0;
  int steps = 0;  ///< By which `to` works on a later step than `from`.
  std::string buffer;
};

struct Task {
  enum class Kind : uint8_t {
    Compute,
    Multiply,  ///< A gemm, which the warp starts and leaves to the matrix unit.
    Move,      ///< A copy by the threads.
    Fetch,     ///< A copy to registers that may run a step early.
    Stream,    ///< A copy into a tile that is `ahead`. Its slots fix its lag.
    Acquire,   ///< The wait for a ring's slot.
    Release,
    Meet,  ///< A barrier of the program's, or a wait for streamed tiles.
  };

  Stmt stmt;
  Kind kind = Kind::Compute;
  Cost cost{};
  int least_lag = 0;
  int most_lag = 0;
  bool is_asynchronous = false;
  std::vector<size_t> partners{};  ///< Gemms whose instructions it shares, if it follows them.
  bool reads_registers = false;    ///< Of a gemm: an operand is a fragment.
  int instructions = 0;            ///< Of an asynchronous gemm, for each warp.
  bool is_cached = false;          ///< Of a fetch: an earlier one of the step loads the same.
  bool branches = false;
  bool is_anchor = false;     ///< Large enough that the search moves it, and moves others past it.
  std::vector<Edge> waits{};  ///< For the tasks that finish in the background.
  std::vector<Edge> before{};
  std::vector<Edge> after{};

  Bits uses = 0;      ///< The fragments whose values it needs.
  Bits sets = 0;      ///< Those that it overwrites whole.
  Bits loads = 0;     ///< The shared tiles that it reads, of those that barriers guard.
  Bits stores = 0;    ///< Those that it writes.
  Bits replaces = 0;  ///< Those whose readers it must wait for.
};

struct LoopGraph {
  /// The lets that any thread can compute at any time. Each lag gets its own copy of them.
  Block lets;
  std::vector<Task> tasks;
  std::vector<Edge> ties;         ///< From each other let to its users, which must have its lag.
  std::vector<int> registers;     ///< That each fragment takes of a thread's.
  int most_registers = 0;         ///< For fragments.
  bool only_accumulates = false;  ///< Then its gemms stay in flight from step to step.
  bool is_frugal = false;
  /// An early fetch stays within the loop's range, which spares it a check for a negative index.
  bool clamps_fetches = false;
  /// How far the model may err between two schedules. The author may have timed their own, so it
  /// stands unless the gain is a larger share.
  double doubt = 0;
  int groups = 1;  ///< The warps that share one of a processor's schedulers.
  const Rates* rates = nullptr;
};

/// Beside an asynchronous gemm, a parallel loop is cut into a task for each of its stores.
LoopGraph graph_of(const For& loop, Kernel& kernel, const Context& context);

struct Row {
  size_t task = 0;
  int lag = 0;

  auto operator<=>(const Row&) const = default;
};

/// Rows run in order. In step j, a row with lag 1 does the work of step j - 1, and one with lag -1
/// that of step j + 1.
using Schedule = std::vector<Row>;

}  // namespace tlt
