#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "passes/meaning/roles.h"

namespace tlt {
namespace {

using Change = std::function<Block(Stmt, const Role&)>;

/// Replaces each statement, given the role that runs it. A parallel loop counts as one.
void change_by_role(Block& block, const Role& role, const Roles& roles, const Change& change) {
  Block result;
  for (Stmt& stmt : block) {
    const Role* inner_role = roles.of(stmt);
    for (Block* inner : stmt.as<Parallel>() ? std::vector<Block*>() : blocks_of(stmt))
      change_by_role(*inner, inner_role != nullptr ? *inner_role : role, roles, change);
    append(result, change(std::move(stmt), role));
  }
  block = std::move(result);
}

Effects effects_here(const Stmt& stmt) {
  return stmt.as<Parallel>() != nullptr ? effects_of(stmt) : own_effects(stmt);
}

Stmt renamed(Stmt stmt, const std::string& from, const std::string& to) {
  if (stmt.as<If>() == nullptr && stmt.as<For>() == nullptr) rename_buffer(stmt, from, to);
  for (Expr* expr : exprs_of(stmt)) {
    *expr = rewrite(*expr, [&](const Expr& part) {
      return part->op == Op::Load && part->name == from ? load(to, part->type, part->operands)
                                                        : part;
    });
  }
  return stmt;
}

struct Uses {
  std::set<const Role*> writers;
  std::vector<const Role*> readers;
};

/// Numbers the threads, so that those with one number make the same stores.
std::vector<size_t> kinds_of_threads(const Uses& uses, int threads) {
  std::map<std::vector<bool>, size_t> numbers;
  std::vector<size_t> kinds;
  for (int thread = 0; thread < threads; ++thread) {
    std::vector<bool> writes;
    for (const Role* role : uses.writers) writes.push_back(role->has[thread]);
    kinds.push_back(numbers.emplace(writes, numbers.size()).first->second);
  }
  return kinds;
}

void separate(const std::string& local, const Uses& uses, Kernel& kernel, const Roles& roles) {
  const std::vector<size_t> kinds = kinds_of_threads(uses, kernel.thread_count());
  const auto kinds_in = [&](const Role& role) {
    std::set<size_t> found;
    for (size_t thread = 0; thread < kinds.size(); ++thread) {
      if (role.has[thread]) found.insert(kinds[thread]);
    }
    return found;
  };
  const bool separates = std::ranges::all_of(
      uses.readers, [&](const Role* role) { return kinds_in(*role).size() == 1; });
  std::map<size_t, std::string> copies;
  change_by_role(kernel.body, roles.everyone(), roles, [&](Stmt stmt, const Role& role) -> Block {
    const Effects effects = effects_here(stmt);
    if (!separates && effects.writes.contains(local) && stmt.as<Parallel>() == nullptr)
      return when(role.condition, {std::move(stmt)});
    if (!separates || !effects.touches(local)) return {std::move(stmt)};
    Block block;
    for (const size_t kind : kinds_in(role)) {
      if (!copies.contains(kind))
        copies[kind] = kernel.add_buffer_like(kernel.buffer(local).whole(), "", Space::Local).name;
      block.push_back(renamed(stmt, local, copies[kind]));
    }
    return block;
  });
}

}  // namespace

void separate_locals(Kernel& kernel, const Roles& roles) {
  std::map<std::string, Uses> uses;
  change_by_role(kernel.body, roles.everyone(), roles, [&](Stmt stmt, const Role& role) -> Block {
    const Effects effects = effects_here(stmt);
    for (const std::string& name : effects.reads) uses[name].readers.push_back(&role);
    for (const std::string& name : effects.writes) {
      uses[name].writers.insert(&role);
      // A statement that does more than set the local cannot be repeated for each copy.
      if (effects.writes.size() > 1) uses[name].readers.push_back(&role);
    }
    return {std::move(stmt)};
  });
  for (const auto& [name, each] : uses) {
    const bool is_written_in_role = each.writers.size() > each.writers.count(&roles.everyone());
    if (is_written_in_role && kernel.buffer(name).space == Space::Local)
      separate(name, each, kernel, roles);
  }
}

}  // namespace tlt
