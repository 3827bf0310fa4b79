#include "passes/meaning/roles.h"

#include <algorithm>
#include <array>
#include <utility>

#include "passes/meaning/own_values.h"

namespace tlt {

int64_t Role::size() const { return std::ranges::count(has, true); }
int64_t Role::first() const { return std::find(has.begin(), has.end(), true) - has.begin(); }
int64_t Role::last() const { return has.rend() - std::find(has.rbegin(), has.rend(), true) - 1; }

bool Role::overlaps(const Role& other) const {
  for (size_t thread = 0; thread < has.size(); ++thread) {
    if (has[thread] && other.has[thread]) return true;
  }
  return false;
}

bool is_signal(const Stmt& stmt) {
  return call_in(stmt, "arrive") != nullptr || call_in(stmt, "wait") != nullptr ||
         call_in(stmt, "meet") != nullptr;
}

Roles::Roles(const Kernel& kernel) : kernel_(kernel), own_{kernel.thread} {
  roles_.push_back({std::vector(kernel.thread_count(), true), boolean(true)});
  walk(kernel.body, [&](const Stmt& stmt) {
    has_signals_ |= is_signal(stmt);
    if (stmt.as<Let>() != nullptr && mentions(stmt, own_)) own_.insert(stmt.as<Let>()->name);
  });
  body = kernel.thread.empty() ? kernel.body : marked(kernel.body, everyone(), {});
}

const Role* Roles::of(const Stmt& stmt) const {
  const auto* branch = stmt.as<If>();
  if (branch == nullptr || branch->condition->op != Op::Call || branch->condition->name != "role")
    return nullptr;
  return &roles_.at(branch->condition.operand(0)->integer);
}

/// Within a role the thread's index has a smaller range, so that `thread // 128` may fold.
Block Roles::marked(Block block, const Role& role, Substitution lets) {
  const Expr thread = role.size() == 1
                          ? Expr(role.first())
                          : variable(kernel_.thread, DType::Int32, {role.first(), role.last(), 1});
  Block result;
  for (Stmt& stmt : block) {
    substitute_operands(stmt, lets);
    substitute_operands(stmt, {{kernel_.thread, thread}});
    const auto* let = stmt.as<Let>();
    const auto* store = stmt.as<Store>();
    if (let != nullptr && own_.contains(let->name) && is_arithmetic(let->value) &&
        is_short(let->value)) {
      lets[let->name] = let->value;
    } else if (stmt.as<If>() != nullptr) {
      append(result, marked_branch(std::move(stmt), role, lets));
    } else if (store != nullptr && store->atomic) {  // Each of the role's threads adds.
      append(result, when(role.condition, {std::move(stmt)}));
    } else if (auto* loop = stmt.as<Parallel>()) {
      loop->body = substitute(substitute(std::move(loop->body), lets), {{kernel_.thread, thread}});
      result.push_back(std::move(stmt));
    } else {
      for (Block* inner : blocks_of(stmt)) *inner = marked(std::move(*inner), role, lets);
      result.push_back(std::move(stmt));
    }
  }
  return result;
}

Block Roles::marked_branch(Stmt stmt, const Role& role, const Substitution& lets) {
  If& branch = *stmt.as<If>();
  if (branch.condition.constant())
    return marked(std::move(branch.condition.is(1) ? branch.then : branch.otherwise), role, lets);
  Expr on_thread = boolean(true);
  Expr rest = boolean(true);
  for_each_conjunct(branch.condition, [&](const Expr& each) {
    Expr& kind = is_of_thread(each, kernel_) ? on_thread : rest;
    kind = both(kind, each);
  });
  if (!on_thread.is(1) && (rest.is(1) || branch.otherwise.empty())) {
    const std::array sides{std::pair{part_of(role, on_thread), when(rest, branch.then)},
                           std::pair{part_of(role, negation(on_thread)), branch.otherwise}};
    const auto is_role = [&](const auto& side) { return works_together(side.second, side.first); };
    if (std::ranges::any_of(sides, is_role)) {
      Block result;
      for (const auto& [part, block] : sides) {
        if (part.size() == 0 || block.empty()) continue;
        const Expr mark = call("role", {std::ssize(roles_)}, {}, DType::Bool);
        result.push_back(
            {If{mark, marked(block, roles_.emplace_back(part), lets), {}}, stmt.location});
      }
      return result;
    }
  }
  for (Block* inner : blocks_of(stmt)) *inner = marked(std::move(*inner), role, lets);
  return {std::move(stmt)};
}

Role Roles::part_of(const Role& role, const Expr& condition) const {
  Role part{role.has, both(role.condition, condition)};
  for (int64_t thread = 0; thread < std::ssize(role.has); ++thread) {
    if (role.has[thread])
      part.has[thread] = substitute(condition, {{kernel_.thread, thread}}).is(1);
  }
  if (part.size() > 0 && part.is_range()) {
    const Expr thread = kernel_.thread_variable();
    part.condition = both(at_most(part.first(), thread), at_most(thread, part.last()));
  }
  return part;
}

bool Roles::works_together(const Block& block, const Role& role) const {
  bool together = false;
  walk(block, [&](const Stmt& stmt) {
    together |= is_signal(stmt) || stmt.as<Gemm>() || stmt.as<Reduce>() ||
                (role.is_range() && is_divided(stmt, kernel_, own_));
  });
  return together;
}

}  // namespace tlt
