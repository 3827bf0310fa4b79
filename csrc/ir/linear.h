// A signed integer expression as a sum of terms: 64 * step + lane - 1.
#pragma once

#include <utility>
#include <vector>

#include "ir/expr.h"

namespace tlt {

struct Linear {
  struct Term {
    Expr atom;  ///< Anything but a sum, a difference or a product with a literal.
    int64_t coefficient = 0;
  };

  DType type = DType::Int32;
  std::vector<Term> terms{};
  int64_t constant = 0;

  static Linear of(const Expr& expr);

  /// Adds `scale * expr`. Equal atoms merge, and terms that cancel go.
  void add(const Expr& expr, int64_t scale);

  /// The terms in their order, then the constant.
  [[nodiscard]] Expr expr() const;
};

}  // namespace tlt
