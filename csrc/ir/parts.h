// Expressions whose long parts have names. Written out, a value that is used twice at each of n
// levels has 2^n nodes. With names it has a few for each level, and so every pass can treat it as
// a tree:
//
//     let _part_0 = x + tanh(x)
//     let _part_1 = _part_0 + tanh(_part_0)
//     _part_1 + tanh(_part_1)
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ir/visit.h"

namespace tlt {

/// Whether an expression has more than `nodes`, written out. It takes no longer to find out.
bool is_longer(const Expr& value, int nodes);

class Parts {
 public:
  /// A shorter part stays in place, where the simplifier and the passes see it whole.
  static constexpr int kLongest = 64;

  /// A variable for the value, and the same one for an equal value. A leaf stands for itself.
  Expr named(const Expr& value);
  Expr named_if_long(const Expr& value);

  /// The lets that a value needs, each after those that it needs itself.
  [[nodiscard]] std::vector<Let> lets_of(const Expr& value) const;
  /// These three see through the names, and take each let once.
  void walk(const Expr& value, const std::function<void(const Expr&)>& visit) const;
  [[nodiscard]] bool mentions(const Expr& value, const std::string& name) const;
  Expr rewrite(const Expr& value, const std::function<Expr(const Expr&)>& change);

  [[nodiscard]] bool empty() const { return lets_.empty(); }
  /// Gives up the lets that some values need, and forgets all. No name is used again.
  std::vector<Let> take(Names needed);

 private:
  [[nodiscard]] std::vector<Let> needed_for(Names needed) const;

  std::vector<Let> lets_;
  std::map<std::string, Expr> variables_;  ///< By their values' text.
  int count_ = 0;
};

}  // namespace tlt
