// A branch that a whole warp takes together, for work that is usually needless.
#pragma once

#include <functional>

#include "ir/program.h"

namespace tlt {

Stmt for_each_element(const Buffer& fragment, Kernel& kernel,
                      const std::function<Store(const Exprs&)>& store);

/// `a || b` without a short circuit, which could become a branch.
Expr either_eagerly(const Expr& a, const Expr& b);

/// Runs `body` if `holds`, given its indices, for any element of `fragment` in the warp.
/// Warps may diverge, so `body` must not write memory: that could call for a barrier inside it.
Block if_any_in_warp(const Buffer& fragment, const std::function<Expr(const Exprs&)>& holds,
                     Block body, Kernel& kernel);

}  // namespace tlt
