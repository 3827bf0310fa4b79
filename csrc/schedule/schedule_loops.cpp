#include <algorithm>
#include <utility>

#include "schedule/expand.h"
#include "schedule/explain.h"
#include "schedule/passes.h"
#include "schedule/search.h"
#include "schedule/timeline.h"

namespace tlt {
namespace {

/// Whether the back end will order single instructions, and explain the loop itself.
bool orders_instructions(const Context& context) {
  return context.target.platform == Platform::Hip;
}

Schedule choose(const LoopGraph& graph, const Stmt& loop, Context& context) {
  const int wish = context.options.schedule;
  if (wish == Options::kAsWritten) return program_order(graph);
  if (wish > Options::kFrugal) return random_schedule(graph, wish);

  if (!loop.as<For>()->overlaps_steps())
    context.note(loop.location, "declined to overlap this loop's steps: it has one stage");
  if (orders_instructions(context)) return with_early_fetches(graph);
  const auto [best, too_large] = search(graph);
  if (!too_large.empty()) {
    context.note(loop.location, "declined a faster schedule: its fragments need ",
                 registers_of(graph, too_large), " registers a thread, and there is room for ",
                 graph.most_registers);
  }
  for (const auto [task, lag] : best) {
    const Task& moved = graph.tasks[task];
    if (lag != 0 && moved.is_anchor)
      context.note(loop.location, "the ", name_of(moved), " runs a step ",
                   lag > 0 ? "late" : "early");
  }
  return best;
}

}  // namespace

void schedule_loops(Kernel& kernel, Context& context) {
  replace_all<For>(kernel.body, [&](Stmt stmt) -> Block {
    const For& loop = *stmt.as<For>();
    if (loop.kind != For::Kind::Pipelined) {
      const auto multiplies = [](const Stmt& inner) { return inner.as<Gemm>() != nullptr; };
      if (loop.kind == For::Kind::Serial && std::ranges::any_of(loop.body, multiplies))
        context.note(stmt.location, "declined to schedule this loop: it is not `T.Pipelined`");
      return {std::move(stmt)};
    }
    const LoopGraph graph = graph_of(loop, kernel, context);
    if (graph.tasks.empty()) return {std::move(stmt)};
    for (const Task& task : graph.tasks) {
      if (task.branches && contains<Gemm>(task.stmt)) {
        context.note(task.stmt.location,
                     "declined to overlap these gemms with the rest of the loop: a branch or an "
                     "inner loop is scheduled as a whole");
      }
    }
    const Schedule schedule = choose(graph, stmt, context);
    if (!orders_instructions(context) && play(graph, schedule) > 0)
      context.note(stmt.location, explain(graph, schedule));
    // Uncut loops leave the vendor's compiler freer, so they stay where only lets move.
    const bool has_lags =
        std::ranges::any_of(schedule, [](const Row& row) { return row.lag != 0; });
    if (!has_lags && schedule == program_order(graph)) {
      const Names early = declared_names(graph.lets);
      std::ranges::stable_partition(stmt.as<For>()->body, [&](const Stmt& inner) {
        return inner.as<Let>() != nullptr && early.contains(inner.as<Let>()->name);
      });
      return {std::move(stmt)};
    }
    return expand(loop, graph, schedule, kernel);
  });
}

}  // namespace tlt
