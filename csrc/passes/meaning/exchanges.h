// Shuffles and votes, among 32 threads whatever the target's own warp.
#pragma once

#include "passes/meaning/own_values.h"
#include "target/target.h"

namespace tlt {

bool is_exchange(const Stmt& stmt);

/// Whether a value evidently is the same in the 32 threads, if only `varying` may differ among
/// them.
bool is_same_in_warp(const Expr& value, const Kernel& kernel, const Names& varying);

class Exchanger {
 public:
  /// Each local that it adds joins `divergent`.
  Exchanger(Kernel& kernel, const Target& target, Names& divergent)
      : kernel_(kernel), target_(target), divergent_(divergent) {}

  /// A bit for each of the 32 threads in which both conditions hold.
  Expr ballot(const Expr& vote, const Expr& active, Block& block);

  /// An `$exchange` or a `$ballot` that the threads make for which `active` holds. Where those may
  /// be only part of a warp, `present` is their ballot.
  Block lowered(const Stmt& stmt, const Expr& active, const Expr& present);

  /// What must run before any of those.
  [[nodiscard]] Block prologue() const;

 private:
  Expr from_lane(const Expr& value, const Expr& distance, Block& block);
  Block refuse_crossing(const Expr& wanted, const Expr& active, const Expr& present,
                        const Location& location);

  Kernel& kernel_;
  const Target& target_;
  Names& divergent_;
  std::map<DType, std::string> cells_;
  /// Since this lane last met them: the lanes that it wanted in vain, and those that made a call
  /// without it.
  std::optional<std::pair<Cell, Cell>> history_;
};

}  // namespace tlt
