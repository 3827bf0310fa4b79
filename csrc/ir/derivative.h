// Symbolic differentiation, by which a backward kernel follows from a function of the forward.
//
//     derivative(x = score, cap * tanh(x))     =>     cap * (1.0 - tanh(score) * tanh(score))
#pragma once

#include "ir/expr.h"

namespace tlt {

/// With respect to the variable `name`. At a tie of `min` or `max`, a constant side wins.
Expr derivative(const Expr& value, const std::string& name);

}  // namespace tlt
