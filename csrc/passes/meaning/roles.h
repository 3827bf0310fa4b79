// The groups of threads to which an author has given different work.
#pragma once

#include <deque>

#include "ir/program.h"
#include "ir/visit.h"

namespace tlt {

struct Role {
  std::vector<bool> has;  ///< Each thread of the block.
  Expr condition;         ///< The same, from the thread's index.

  [[nodiscard]] int64_t size() const;
  [[nodiscard]] int64_t first() const;
  [[nodiscard]] int64_t last() const;
  [[nodiscard]] bool is_range() const { return last() - first() + 1 == size(); }
  /// Negative if the threads are scattered.
  [[nodiscard]] int64_t first_of_range() const { return is_range() ? first() : -1; }
  [[nodiscard]] bool overlaps(const Role& other) const;
};

/// A kernel's body with its roles marked as `if $role(N)`, which hides that threads differ on it.
class Roles {
 public:
  explicit Roles(const Kernel& kernel);

  /// False if the kernel has neither a role nor an mbarrier.
  [[nodiscard]] bool any() const { return roles_.size() > 1 || has_signals_; }
  [[nodiscard]] const Role& everyone() const { return roles_.front(); }
  /// Null unless the statement is a role's mark.
  [[nodiscard]] const Role* of(const Stmt& stmt) const;

  Block body;

 private:
  Block marked(Block block, const Role& role, Substitution lets);
  Block marked_branch(Stmt stmt, const Role& role, const Substitution& lets);
  [[nodiscard]] Role part_of(const Role& role, const Expr& condition) const;
  [[nodiscard]] bool works_together(const Block& block, const Role& role) const;

  const Kernel& kernel_;
  Names own_;  ///< The thread's index, and the lets that follow it.
  std::deque<Role> roles_;
  bool has_signals_ = false;
};

/// Whether the statement arrives at an mbarrier or a named barrier, or waits for one.
bool is_signal(const Stmt& stmt);

/// A thread has its own registers. So a local that roles write separately becomes a local for each,
/// and so does a fragment that several write. What reads across roles gets each thread's own value.
/// Throws a UserError if roles would see each other's work in a fragment that cannot be separated.
void separate_locals(Kernel& kernel, const Roles& roles);

}  // namespace tlt
