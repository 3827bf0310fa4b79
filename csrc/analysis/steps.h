// How the positions of stores change from step to step of one loop.
#pragma once

#include "ir/linear.h"
#include "ir/program.h"
#include "ir/visit.h"

namespace tlt {

class Steps {
 public:
  Steps(const For& loop, const Kernel& kernel);

  /// Whether no two steps touch the same element of a box.
  [[nodiscard]] bool move_on(const std::vector<Range>& ranges) const;
  /// Whether that holds, or each step stores to the same elements from the same threads.
  /// `has_owners` says that only one of a step's iterations can store to a given element.
  [[nodiscard]] bool keep_apart(const std::vector<Range>& ranges, bool has_owners) const;

 private:
  [[nodiscard]] bool changes(const Expr& value) const { return mentions(value, changing_); }
  /// Whether a value changes from step to step, or within one.
  [[nodiscard]] bool varies(const Expr& value) const {
    return changes(value) || mentions(value, inner_);
  }
  /// Adds `value * scale` to a linear form, inlining the loop's lets `depth` levels deep.
  void add(Linear& sum, const Expr& value, int64_t scale, int depth) const;
  /// Whether a range's stride from step to step is at least what one step can touch.
  [[nodiscard]] bool moves_on(const Range& range) const;

  Expr step_;
  Names changing_;  ///< From step to step.
  Names inner_;     ///< The indices of inner loops, and the lets that vary.
  Substitution lets_;
};

}  // namespace tlt
