#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "backends/cuda/passes.h"

namespace tlt {
namespace {

/// A step, cut where it waits for its last gemm.
struct Step {
  Block acquires;
  Block start;  ///< Up to that gemm.
  Block finish;
};

/// A loop's body with its lets written out. Nothing if one of them loads.
std::optional<Block> without_lets(const Block& block) {
  Substitution values;
  Block body;
  for (const Stmt& stmt : block) {
    const auto* let = stmt.as<Let>();
    if (let != nullptr && !own_effects(stmt).reads.empty()) return std::nullopt;
    if (let != nullptr) values[let->name] = substitute(let->value, values);
    if (let == nullptr) append(body, substitute({stmt}, values));
  }
  return body;
}

/// Whether a statement needs neither a slot nor anything else in memory.
bool only_adds_up(const Stmt& stmt, const Kernel& kernel) {
  Effects effects = effects_of(stmt);
  effects.reads.merge(effects.writes);
  return is_handoff(stmt, Handoff::Kind::Release) ||
         (stmt.as<Parallel>() != nullptr &&
          std::ranges::all_of(effects.reads, [&](const std::string& name) {
            return kernel.buffer(name).space == Space::Fragment;
          }));
}

/// Nothing unless the step begins with a gemm from rings, and ends by working on a gemm's result.
/// A step with only one gemm is up to 6% slower if it is rotated, on an H100.
std::optional<Step> parts_of(const For& loop, const Kernel& kernel) {
  const std::vector<const Gemm*> gemms = find_all<Gemm>(loop.body);
  const auto is_plain = [](const Gemm* gemm) {
    return gemm->clear && !gemm->plan->a_behind && !gemm->plan->b_behind;
  };
  if (loop.kind != For::Kind::Pipelined || gemms.size() < 2 ||
      !std::ranges::all_of(gemms, is_plain))
    return std::nullopt;
  Step step;
  Names acquired;
  for (const Stmt& stmt : without_lets(loop.body).value_or(Block{})) {
    if (is_handoff(stmt, Handoff::Kind::Acquire)) {
      const Handoff& acquire = *stmt.as<Handoff>();
      // The step before still holds a slot, and a third keeps the producer ahead.
      if (acquire.rows.end || kernel.buffer(acquire.buffer).ring < 3 ||
          !acquired.insert(acquire.buffer).second ||
          mentions(joined({step.start, step.finish}), {acquire.buffer}))
        return std::nullopt;
      step.acquires.push_back(stmt);
      continue;
    }
    if (!blocks_of(stmt).empty() && contains<Handoff>(stmt)) return std::nullopt;
    if (stmt.as<Await>() != nullptr) append(step.start, std::exchange(step.finish, {}));
    (stmt.as<Await>() != nullptr || !step.finish.empty() ? step.finish : step.start)
        .push_back(stmt);
  }
  if (step.acquires.empty() || step.finish.empty() ||
      asynchronous_gemm(step.start.front()) == nullptr || mentions(step.finish, {loop.name}) ||
      !std::all_of(step.finish.begin() + 1, step.finish.end(),
                   [&](const Stmt& stmt) { return only_adds_up(stmt, kernel); }))
    return std::nullopt;
  // The loop's own branch now keeps the work before the wait.
  if (const auto* last = step.start.back().as<Evaluate>();
      last != nullptr && last->call->name == "end_overlap")
    step.start.pop_back();
  return step;
}

}  // namespace

void rotate_steps(Kernel& kernel, Context& context) {
  if (!may_spend_registers(context)) return;
  replace_all<For>(kernel.body, [&](Stmt stmt) -> Block {
    For& loop = *stmt.as<For>();
    const std::optional<Step> step = parts_of(loop, kernel);
    if (!step) return {std::move(stmt)};
    context.note(stmt.location,
                 "a step waits for its tiles while the last gemm of the one before runs");
    const Expr runs = less(loop.start, loop.end);
    const Block first = substitute(step->start, {{loop.name, loop.start}});
    loop.start = loop.start + 1;
    loop.body = joined({step->acquires, step->finish, step->start});
    return when(runs, joined({step->acquires, first, {std::move(stmt)}, step->finish}));
  });
}

}  // namespace tlt
