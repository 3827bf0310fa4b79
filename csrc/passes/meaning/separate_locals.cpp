#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "passes/meaning/roles.h"
#include "support/error.h"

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

using RoleSet = std::set<const Role*>;

struct Uses {
  RoleSet writers;
  RoleSet readers;
  RoleSet entangled;  ///< Writers whose statement does more, so that it cannot be repeated.
};

/// Numbers the threads, so that those with one number make the same stores.
class Kinds {
 public:
  Kinds(const RoleSet& writers, int threads) {
    std::map<std::vector<bool>, size_t> numbers;
    for (int thread = 0; thread < threads; ++thread) {
      std::vector<bool> writes;
      for (const Role* role : writers) writes.push_back(role->has[thread]);
      kinds_.push_back(numbers.emplace(writes, numbers.size()).first->second);
    }
  }

  [[nodiscard]] std::set<size_t> in(const Role& role) const {
    std::set<size_t> found;
    for (size_t thread = 0; thread < kinds_.size(); ++thread) {
      if (role.has[thread]) found.insert(kinds_[thread]);
    }
    return found;
  }

  [[nodiscard]] bool are_mixed_in(const RoleSet& roles) const {
    return std::ranges::any_of(roles, [&](const Role* role) { return in(*role).size() > 1; });
  }

 private:
  std::vector<size_t> kinds_;
};

/// Where a buffer's values live afterwards.
enum class Holders : uint8_t { Kinds, Threads, Both };

void separate(const std::string& name, const Kinds& kinds, Holders holders, Kernel& kernel,
              const Roles& roles) {
  std::map<size_t, std::string> copies;
  const Buffer buffer = kernel.buffer(name);
  change_by_role(kernel.body, roles.everyone(), roles, [&](Stmt stmt, const Role& role) -> Block {
    const Effects effects = effects_here(stmt);
    if (!effects.touches(name)) return {std::move(stmt)};
    const bool writes = effects.writes.contains(name);
    Block block;
    if (holders != Holders::Threads && (writes || kinds.in(role).size() == 1)) {
      for (const size_t kind : kinds.in(role)) {
        if (!copies.contains(kind))
          copies[kind] = kernel.add_buffer_like(buffer.whole(), "", buffer.space).name;
        block.push_back(renamed(stmt, name, copies[kind]));
      }
      if (holders == Holders::Kinds || !writes) return block;
    }
    const bool is_guarded = writes && stmt.as<Parallel>() == nullptr;
    append(block, when(is_guarded ? role.condition : boolean(true), {std::move(stmt)}));
    return block;
  });
  if (holders == Holders::Kinds) kernel.remove_buffer(name);
}

void separate_local(const std::string& name, const Uses& uses, Kernel& kernel, const Roles& roles) {
  const Kinds kinds(uses.writers, kernel.thread_count());
  Holders holders = Holders::Kinds;
  if (kinds.are_mixed_in(uses.readers) || kinds.are_mixed_in(uses.entangled))
    holders = uses.entangled.empty() ? Holders::Both : Holders::Threads;
  separate(name, kinds, holders, kernel, roles);
}

void separate_fragment(const std::string& name, Uses uses, Kernel& kernel, const Roles& roles) {
  const auto is_read_in = [&](const Role* role) {
    return std::ranges::any_of(uses.readers, [&](const Role* reader) {
      return reader->size() <= role->size() && reader->overlaps(*role);
    });
  };
  std::erase_if(uses.writers,
                [&](const Role* role) { return role->size() == 1 || !is_read_in(role); });
  const auto has_rival = [&](const Role* role) {
    return !std::ranges::all_of(uses.writers,
                                [&](const Role* other) { return other->overlaps(*role); });
  };
  if (std::ranges::none_of(uses.writers, has_rival)) return;
  const Kinds kinds(uses.writers, kernel.thread_count());
  require(!kinds.are_mixed_in(uses.readers) && !kinds.are_mixed_in(uses.entangled),
          kernel.buffer(name).location, "several roles keep values of their own in `", name,
          "`, which is also used across them. Allocate a fragment for each role.");
  separate(name, kinds, Holders::Kinds, kernel, roles);
}

}  // namespace

void separate_locals(Kernel& kernel, const Roles& roles) {
  std::map<std::string, Uses> uses;
  change_by_role(kernel.body, roles.everyone(), roles, [&](Stmt stmt, const Role& role) -> Block {
    const Effects effects = effects_here(stmt);
    for (const std::string& name : effects.reads) {
      // A statement that only updates a buffer can update each copy.
      if (effects.writes != Names{name} || kernel.buffer(name).space != Space::Local)
        uses[name].readers.insert(&role);
    }
    for (const std::string& name : effects.writes) {
      uses[name].writers.insert(&role);
      if (effects.writes.size() > 1) uses[name].entangled.insert(&role);
    }
    return {std::move(stmt)};
  });
  for (const auto& [name, each] : uses) {
    if (each.writers.size() == each.writers.count(&roles.everyone())) continue;
    const Space space = kernel.buffer(name).space;
    if (space == Space::Local) separate_local(name, each, kernel, roles);
    if (space == Space::Fragment) separate_fragment(name, each, kernel, roles);
  }
}

}  // namespace tlt
