#include "backends/hip/order/price.h"

#include <algorithm>

#include "backends/hip/passes.h"

namespace tlt {
namespace {

using Kind = Instruction::Kind;

/// One of the two counters on which a wave waits. Its accesses finish in order.
struct Counter {
  int issued = 0;
  int finished = 0;

  /// What a wait for the `number`th access leaves in flight, or `no_wait`.
  int wait_for(int number, int no_wait) {
    if (number <= finished) return no_wait;
    finished = number;
    return std::min(issued - number, no_wait - 1);
  }
};

Work instructions_of(const StepGraph& graph, const Placement& placement, const Limits& limits) {
  const Instruction no_wait{Kind::Wait};
  Counter memory;
  Counter shared;
  // Where each operation's last load, and its last read, stand in their counters.
  std::vector<int> loads(graph.operations.size());
  std::vector<int> reads(graph.operations.size());
  std::vector<int> issued_before(limits.ripe_after);  // The accesses to LDS, at each MFMA.
  Work step;
  const auto wait = [&](int load, int read) {
    const int memory_left = memory.wait_for(load, no_wait.memory_left);
    const int shared_left = shared.wait_for(read, no_wait.shared_left);
    if (memory_left != no_wait.memory_left || shared_left != no_wait.shared_left)
      step.push_back({Kind::Wait, 0, memory_left, shared_left});
  };
  const auto issue = [&](int number) {
    int load = 0;
    int read = 0;
    for (const Dependence& edge : graph.operations[number].before) {
      if (edge.latency == 0) continue;
      load = std::max(load, loads[edge.other]);
      read = std::max(read, reads[edge.other]);
    }
    if (limits.joins_waits() && read > shared.finished)
      read = std::max(read, *(issued_before.end() - limits.ripe_after));
    wait(load, read);
    if (graph.operations[number].multiplies()) issued_before.push_back(shared.issued);
    for (const Instruction& each : graph.operations[number].work) {
      step.push_back(each);
      if (each.kind >= Kind::SharedRead && each.kind <= Kind::Permute)
        reads[number] = ++shared.issued;
      const bool stores = each.kind == Kind::Store || each.kind == Kind::Atomic;
      if (each.kind == Kind::Load || (stores && limits.timings.counts_stores))
        loads[number] = ++memory.issued;
    }
  };
  const std::vector<int> order = placement.order();
  // The first step only leaves accesses in flight for the second.
  for (int steps = 0; steps < 2; ++steps) {
    step.clear();
    for (const int number : order) {
      if (number != Placement::kBarrier) {
        issue(number);
      } else {
        wait(0, shared.issued);
        step.push_back({Kind::Barrier});
      }
      if (const auto level = placement.priority_after(number))
        step.push_back({Kind::Priority, *level});
    }
    step.insert(step.end(), {{Kind::Scalar}, {Kind::Scalar}, {Kind::Jump}});
  }
  return step;
}

}  // namespace

LoopPrice price(const StepGraph& graph, const Placement& placement, const Limits& limits,
                const UnitTimings& timings) {
  return price_loop(instructions_of(graph, placement, limits), limits.waves * kSimds, timings);
}

}  // namespace tlt
