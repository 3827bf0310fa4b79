#include "passes/guard_maxima.h"

#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "passes/warp_vote.h"

namespace tlt {
namespace {

/// The fragment `limit`, if the statement is `parallel { if limit[i] < maximum[i] { ... } }`.
std::string limit_in(const Stmt& stmt, const std::string& maximum) {
  const auto* loop = stmt.as<Parallel>();
  const If* branch = loop != nullptr && loop->body.size() == 1 ? loop->body[0].as<If>() : nullptr;
  if (branch == nullptr || !branch->otherwise.empty() || branch->condition->op != Op::Less)
    return "";
  const Expr& limit = branch->condition.operand(0);
  const Expr& top = branch->condition.operand(1);
  const bool compares = limit->op == Op::Load && top->op == Op::Load && top->name == maximum &&
                        limit->operands == top->operands;
  return compares ? limit->name : "";
}

void guard_in(Block& block, Kernel& kernel, Context& context) {
  for (auto stmt = block.begin(); stmt != block.end() && stmt + 1 != block.end(); ++stmt) {
    auto* reduce = stmt->as<Reduce>();
    if (reduce == nullptr || reduce->kind != Reduce::Kind::Max || reduce->accumulate ||
        reduce->scope != Reduce::Scope::Whole || !reduce->scratch.empty())
      continue;
    const Buffer& top = kernel.buffer(reduce->result.buffer);
    const std::string limit = limit_in(stmt[1], top.name);
    if (limit.empty() || kernel.buffer(limit).layout != top.layout) continue;
    const auto end = std::find_if(stmt + 1, block.end(), [&](const Stmt& later) {
      return limit_in(later, top.name) != limit;
    });
    Block rare(stmt + 1, end);
    if (count_readers(rare, top.name) != count_readers(kernel.body, top.name)) continue;

    context.note(stmt->location, "threads combine `", top.name, "` only when it passes `", limit,
                 "`");
    rare.insert(rare.begin(), *stmt)->as<Reduce>()->scope = Reduce::Scope::Across;
    reduce->scope = Reduce::Scope::Within;
    const auto passes = [&](const Exprs& at) {
      return less(load(limit, kernel.buffer(limit).dtype(), at), load(top.name, top.dtype(), at));
    };
    const Block guarded = if_any_in_warp(top, passes, std::move(rare), kernel);
    stmt = block.insert(block.erase(stmt + 1, end), guarded.begin(), guarded.end());
  }
}

}  // namespace

void guard_maxima(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* loop = stmt.as<For>()) guard_in(loop->body, kernel, context);
  });
}

}  // namespace tlt
