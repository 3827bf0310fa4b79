// A branch that a whole warp takes together, for work that is usually needless.
#pragma once

#include <functional>

#include "ir/program.h"

namespace tlt {

/// Runs `body` if `holds`, given its indices, for any element of `fragment` in the warp.
Block if_any_in_warp(const Buffer& fragment, const std::function<Expr(const Exprs&)>& holds,
                     Block body, Kernel& kernel);

}  // namespace tlt
