// How TMA sees a region of a global tensor.
#pragma once

#include "ir/program.h"

namespace tlt {

class TensorView {
 public:
  /// Declares a tensor map whose box is one panel, `columns` along the region's contiguous
  /// dimension and `rows` along its other one, or finds the same map among the kernel's.
  TensorView(Kernel& kernel, const Region& region, int64_t columns, int64_t rows);

  [[nodiscard]] const Expr& map() const { return map_; }
  /// The four coordinates of the box whose corner is that element of the region's tile.
  [[nodiscard]] Exprs coordinates(const Exprs& corner) const;

 private:
  Region region_;
  std::vector<int64_t> order_;
  Expr map_;
};

}  // namespace tlt
