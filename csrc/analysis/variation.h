// How a value varies with a running maximum, and what each operator makes of that. See shifts.h.
#pragma once

#include "ir/stmt.h"

namespace tlt {

struct Variation {
  enum class Kind : uint8_t {
    Zero,    ///< It is 0, which every weight can be.
    Shift,   ///< A sum of the three terms below and, unless it is `pure`, of something fixed.
    Weight,  ///< Something fixed, times 2 to the power of such a sum.
    Peak,    ///< The step's own maximum, times `score`.
    Unset,   ///< A test for a maximum of -inf. While that holds, the maximum is the exact one.
    Unknown,
  };

  Kind kind = Kind::Shift;
  Expr before = real(0);  ///< The coefficient of the running maximum before the step,
  Expr after = real(0);   ///< of the one after it,
  Expr score = real(0);   ///< and of the score that it is the maximum of.
  bool pure = false;
  Expr row{};        ///< Whose maximum it is. For a whole buffer, the dimension that numbers them.
  Expr constant{};   ///< The value itself, if it is the same throughout the loop.
  Location cause{};  ///< Of being unknown.

  static Variation unknown(const Location& cause) {
    return {.kind = Kind::Unknown, .cause = cause};
  }
  /// Whether it does not depend on the maximum.
  [[nodiscard]] bool is_fixed() const;
  /// Whether it is the running maximum itself, from before the step or from after it.
  [[nodiscard]] bool is_maximum(bool is_after) const;
  [[nodiscard]] bool varies_like(const Variation& other) const;
};

/// Compares two coefficients at an arbitrary value of each variable, to float32's precision.
bool are_equal(const Expr& a, const Expr& b);

/// Of a value that is either.
Variation either_of(const Variation& a, const Variation& b, const Location& location);

/// Of an operator's result.
Variation variation_of(const Expr& expr, const std::vector<Variation>& operands,
                       const Location& location);

}  // namespace tlt
