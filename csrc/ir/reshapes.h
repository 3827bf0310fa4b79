// The one copy whose two sides differ in shape. `passes/layouts/reshapes.h` makes it.
#pragma once

#include "ir/program.h"

namespace tlt {

/// Whether a copy moves a fragment's elements, in row-major order, to one of another shape.
inline bool is_reshape(const Copy& copy, const Kernel& kernel) {
  const Buffer& from = kernel.buffer(copy.source.buffer);
  const Buffer& to = kernel.buffer(copy.target.buffer);
  return from.space == Space::Fragment && to.space == Space::Fragment &&
         (from.transient || to.transient) && from.elements() == to.elements() &&
         copy.source.shape() != copy.target.shape();
}

}  // namespace tlt
