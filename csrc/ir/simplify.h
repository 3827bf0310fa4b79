// The algebra behind `apply`.
#pragma once

#include "ir/expr.h"

namespace tlt {

/// A simpler form of a typed operator node whose operands are simple, or no expression.
/// Infinities, NaN and signed zeros keep their meaning.
Expr simplify(const Node& node);

}  // namespace tlt
