// How a launch's threads share the tiles that they add to.
#pragma once

#include "ir/expr.h"

namespace tlt::cpu {

/// The locks of one launch. A prime, so that tiles a power of two apart seldom share one.
inline constexpr int kLocks = 61;

/// One thread takes all the blocks that add to the same tiles, if this is 1 for the number of such
/// groups: if they keep the threads busy for three quarters of the time. Otherwise it is 0.
/// It uses only the operators that a launch can compute.
inline Expr fills_threads(const Expr& groups, const Expr& threads) {
  const Expr places = maximum((groups + threads - 1) / threads * threads, 1);
  return minimum(groups * 4 / (places * 3), 1);
}

}  // namespace tlt::cpu
