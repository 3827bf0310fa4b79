// A signed integer expression as a sum of terms: 64 * step + lane - 1.
#pragma once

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
  bool has_wrapped = false;  ///< A coefficient or the constant has passed 64 bits.

  static Linear of(const Expr& expr);

  /// Adds `scale * expr`. Equal atoms merge, and terms that cancel go.
  void add(const Expr& expr, int64_t scale);

  /// Whether the type holds the constant, each coefficient, and their negatives.
  [[nodiscard]] bool fits() const;
  /// Of the mathematical sum, which may lie beyond the type.
  [[nodiscard]] Facts range() const;
  /// The terms in their order, then the constant. Requires `fits`.
  ///
  /// In this order a partial sum may overflow where the author's did not. The hardware wraps, so
  /// the whole is still right, and nothing may be concluded from a part.
  [[nodiscard]] Expr expr() const;
};

}  // namespace tlt
