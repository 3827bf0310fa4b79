// The algebra behind `apply`.
#pragma once

#include "ir/expr.h"

namespace tlt {

/// A simpler form of a typed operator node whose operands are simple, or no expression.
/// Infinities, NaN and signed zeros keep their meaning.
Expr simplify(const Node& node);

/// An operator on two numbers, in 64 bits that wrap. A unary one ignores `b`. Nothing if it has no
/// integer result, or for a divisor that is not positive.
std::optional<int64_t> fold_integers(Op op, int64_t a, int64_t b);

}  // namespace tlt
