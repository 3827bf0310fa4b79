// The machine instructions that a loop's statements will become. These are estimates, since LLVM
// selects the instructions. They steer the order, and never decide a result.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "analysis/compute_unit.h"
#include "passes/context.h"

namespace tlt {

using Work = std::vector<Instruction>;

class WorkCounter {
 public:
  WorkCounter(const For& loop, const Kernel& kernel, const Target& target);

  /// Whether a value can differ between the loop's steps. LLVM computes any other before the loop.
  [[nodiscard]] bool changes(const Expr& value) const;
  /// Whether it can differ between a wave's lanes. Any other integer runs on the scalar unit.
  [[nodiscard]] bool is_vector(const Expr& value) const;
  /// Whether it reads one int32 from a tensor, for the whole wave.
  [[nodiscard]] bool is_read_for_all(const Expr& value) const;
  /// Introduces a new local, which changes, or a new let, which does not.
  void note_local(const std::string& buffer, bool is_vector);
  void note_invariant(const Let& let);

  [[nodiscard]] Work work_of(const Expr& value) const;
  /// What an earlier statement has computed already, such as an address, is then free.
  Work work_of(const Block& statements);

  /// The registers of the values that those statements take from before the loop.
  [[nodiscard]] int invariant_registers() const { return static_cast<int>(invariants_.size()); }

 private:
  void count(const Expr& value, Work& work, bool shares) const;
  void count_call(const Expr& call, Work& work) const;
  void count(const Stmt& stmt, Work& work);

  const Kernel& kernel_;
  const Target& target_;
  Names changing_;  ///< Variables and locals.
  Names vectors_;
  bool follows_list_ = false;  ///< Each step reads its own entry, as of a route or a page table.
  mutable std::set<std::string> computed_;
  mutable std::set<std::string> invariants_;
};

int count_of(const Work& work, Instruction::Kind kind);
bool is_transcendental(const Expr& value);

}  // namespace tlt
