// Symbolic differentiation, by which a backward kernel follows from a function of the forward.
//
//     derivative(x = score, cap * tanh(x))     =>     cap * (1.0 - tanh(score) * tanh(score))
#pragma once

#include "ir/parts.h"

namespace tlt {

/// With respect to the variable `name`. At a tie of `min` or `max`, a constant side wins.
/// `value` may use `parts`, and the slope's own long parts join those.
Expr derivative(const Expr& value, const std::string& name, Parts& parts);

/// With respect to `loads[which]`, for an integer `which` that is known only at run time. It is
/// about as long as one of those slopes, and a NaN in another does not reach it.
Expr derivative(const Expr& value, const Exprs& loads, const Expr& which, Parts& parts);

}  // namespace tlt
