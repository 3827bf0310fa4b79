#pragma once

#include <vector>

#include "ir/program.h"

namespace tlt::cpu {

/// The part of a tile that lies inside the tensors which it is copied from or to.
struct Clip {
  Exprs first;
  Exprs end;
  Expr indices_inside = boolean(true);  ///< Of the dimensions that the tile lacks.

  explicit Clip(const std::vector<int64_t>& shape)
      : first(shape.size(), 0), end(shape.begin(), shape.end()) {}

  void narrow_to(const Buffer& whole, const Region& region);

  /// Whether at least `least[d]` elements are left in each dimension d.
  [[nodiscard]] Expr keeps(const std::vector<int64_t>& least) const;
};

}  // namespace tlt::cpu
