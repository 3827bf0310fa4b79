// The box of a tile that a role's threads fill together. For 128 threads, `r < 4` and `e < 8`:
//
//     tile[k, r * 16 + t // 8, t % 8 * 8 + e]    is    tile[k, 0 +: 64, 0 +: 64]
//
// At its place (i, j), `t // 8` is `i - r * 16`, and `e` is `j - t % 8 * 8`.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "passes/meaning/roles.h"

namespace tlt {

struct ThreadBox {
  Region region;
  std::vector<Index> indices;                ///< New ones, for the region's dimensions.
  std::vector<std::pair<Expr, Expr>> terms;  ///< One of each such index, and what it equals.

  /// The tile's indices for a place.
  [[nodiscard]] Exprs element() const;
  /// The same value. The thread and the loops cancel out of it if it follows from the place alone.
  [[nodiscard]] Expr by_place(Expr value) const;
};

/// Nothing unless the store reaches every element of a box inside its tile, and no other, when
/// each of the role's threads runs it in all steps of the loops. Their bounds must be numbers.
std::optional<ThreadBox> box_of_threads(const Store& store, const std::vector<For>& loops,
                                        const Role& role, Kernel& kernel);

}  // namespace tlt
