#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"

namespace tlt {
namespace {

/// Whether the loop's index chooses the slot of a gemm's operand, and no register.
bool counts_slots(const For& loop, const Kernel& kernel) {
  bool chooses_slot = false;
  bool chooses_register = false;
  for (const auto& [name, indices, is_store] : element_accesses(loop.body)) {
    for (const Expr& index : indices)
      chooses_register |= kernel.buffer(name).space > Space::Shared && mentions(index, {loop.name});
  }
  walk(loop.body, [&](const Stmt& stmt) {
    for (const Region* region : regions_of(stmt)) {
      const bool is_shared = kernel.space(*region) == Space::Shared;
      chooses_slot |= is_shared && stmt.as<Gemm>() != nullptr &&
                      region->ranges[0] == Range{loop.variable()} &&
                      effects_of(loop.body).writes.contains(region->buffer);
      for (const Range& range : region->ranges)
        chooses_register |=
            kernel.space(*region) > Space::Shared && mentions(range.start, {loop.name});
    }
  });
  return chooses_slot && !chooses_register;
}

bool counts_from_zero(const For& loop) {
  return !loop.condition && loop.kind != For::Kind::Pipelined && loop.start.is(0) &&
         loop.end->type == DType::Int32;
}

}  // namespace

void join_slot_loops(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& stmt) {
    const auto* laps = stmt.as<For>();
    const For* slots =
        laps != nullptr && laps->body.size() == 1 ? laps->body[0].as<For>() : nullptr;
    if (slots == nullptr || !counts_from_zero(*laps) || !counts_from_zero(*slots) ||
        slots->end.constant() < 2 || laps->end->facts.min < 0 ||
        laps->end->facts.max > INT32_MAX / slots->end->integer || !counts_slots(*slots, kernel))
      return;
    context.note(stmt.location, "this loop takes a step for each slot");
    For joined{kernel.fresh_name("step"), 0, laps->end * slots->end};
    const Expr step = joined.variable();
    joined.body = substitute(slots->body,
                             {{laps->name, step / slots->end}, {slots->name, step % slots->end}});
    stmt.node = std::move(joined);
  });
}

}  // namespace tlt
