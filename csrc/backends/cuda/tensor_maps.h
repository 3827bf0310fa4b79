// How TMA sees a region of a global tensor.
#pragma once

#include "ir/program.h"

namespace tlt {

class TensorView {
 public:
  /// Declares a tensor map whose box is `rows` of one panel of the shared tile, or finds the same
  /// map among the kernel's.
  TensorView(Kernel& kernel, const Region& region, const Buffer& tile, int64_t rows);

  [[nodiscard]] const Expr& map() const { return map_; }
  /// The four coordinates of the box whose corner is that element of the region's tile.
  [[nodiscard]] Exprs coordinates(const Exprs& corner) const;

 private:
  Region region_;
  std::vector<int64_t> order_;
  Expr map_;
};

}  // namespace tlt
