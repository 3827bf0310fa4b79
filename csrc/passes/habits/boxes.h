// The box that one access of a parallel loop covers. In `parallel i < 8, j < 64`:
//
//     x[b, n + j, i]    is    x[b, n +: 64, 0 +: 8], at (j, i)
#pragma once

#include <optional>
#include <vector>

#include "analysis/accesses.h"

namespace tlt {

struct Box {
  Region region;
  Exprs within;  ///< The loop's index along each of the region's dimensions.
};

/// Nothing unless the box has a dimension, and may be touched whether or not the loop would.
std::optional<Box> box_of(const ElementAccess& access, const Parallel& loop, const Kernel& kernel);

/// Takes an index out of each remainder that it cannot make wrap. With `j` below 32,
/// `(32 * k + j) % 128` is `32 * k % 128 + j`.
Expr unwrapped(const Expr& position, const Expr& index, int64_t extent);

}  // namespace tlt
