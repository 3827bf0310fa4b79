// The places of a thread's rows in a gather (ir/gathers.h). It looks them all up before it uses
// any, so that their loads wait together. In a pipelined loop it looks them up a step early, or
// only once if they never change, and gathers of the same rows share them.
#pragma once

#include <map>

#include "lowering/threads.h"

namespace tlt {

class GatheredRows {
 public:
  /// The thread has `count` rows, and `row_of` gives the tile's row for each of their numbers.
  GatheredRows(const Region& source, int64_t count, std::function<Expr(const Expr&)> row_of,
               Threads& threads);

  /// What is left to do before the first access.
  [[nodiscard]] const Block& look_ups() const { return look_ups_; }
  /// Whether what is looked up chooses among places.
  [[nodiscard]] bool has_choice() const;
  /// The tensor's indices for an element in the thread's row of that number.
  [[nodiscard]] Exprs indices(const Expr& number, const Expr& column) const;

 private:
  const Buffer& look_up(const Expr& index, Threads& threads);
  /// For such an index. Its loads are looked up first, since a branch on one would wait
  /// for it before the next had started.
  const Buffer& choose(const Expr& index, Threads& threads);

  int64_t count_;
  std::function<Expr(const Expr&)> row_of_;
  Region source_;
  std::map<size_t, const Buffer*> places_;  ///< For each dimension that varies by row.
  Block look_ups_;
};

}  // namespace tlt
