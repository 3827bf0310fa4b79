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

/// The step before still holds a slot, and a third keeps the producer ahead.
bool may_come_early(const Stmt& stmt, const Kernel& kernel) {
  return is_handoff(stmt, Handoff::Kind::Acquire) && !stmt.as<Handoff>()->rows.end &&
         kernel.buffer(stmt.as<Handoff>()->buffer).ring > 2;
}

/// Nothing unless the step begins with a gemm from rings, and ends by working on a gemm's result.
/// On an H100, rotating a step of only one gemm costs up to 6%, and moving its later acquires 5%.
std::optional<Step> parts_of(const For& loop, const Kernel& kernel) {
  const std::vector<const Gemm*> gemms = find_all<Gemm>(loop.body);
  if (loop.kind != For::Kind::Pipelined || gemms.size() < 2 ||
      !std::ranges::all_of(gemms, &Gemm::clear))
    return std::nullopt;
  const Block body = without_lets(loop.body).value_or(Block{});
  const auto start = std::ranges::find_if_not(
      body, [&](const Stmt& stmt) { return may_come_early(stmt, kernel); });
  const auto wait = std::find_if(body.rbegin(), body.rend(),
                                 [](const Stmt& stmt) { return stmt.as<Await>() != nullptr; });
  if (start == body.begin() || wait == body.rend() || asynchronous_gemm(*start) == nullptr ||
      !std::all_of(wait.base(), body.end(),
                   [&](const Stmt& stmt) { return only_adds_up(stmt, kernel); }))
    return std::nullopt;
  Step step{{body.begin(), start}, {start, wait.base() - 1}, {wait.base() - 1, body.end()}};
  return mentions(step.finish, {loop.name}) ? std::nullopt : std::optional(std::move(step));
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
