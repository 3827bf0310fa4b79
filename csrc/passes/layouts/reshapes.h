// A loop may index a fragment as if it had another shape. It then gets a fragment of that shape:
//
//     parallel i < 64, g < 4, k < 32 {        copy f -> f_reshaped
//       y[i, g, k] = f[i, g * 32 + k]    =>   parallel i < 64, g < 4, k < 32 {
//     }                                         y[i, g, k] = f_reshaped[i, g, k] }
//
// Such a copy keeps the elements in row-major order. Where the layout's digits can be cut at the
// new dimensions, each stays in its register.
#pragma once

#include "ir/reshapes.h"
#include "passes/context.h"

namespace tlt {

/// Rewrites a parallel loop so. Any other statement stays as it is.
Block reshape_operands(Stmt stmt, Kernel& kernel);

/// The layout for `to` in which no element of `from` moves, if there is one.
std::optional<Layout> reshaped_layout(const Buffer& from, const Buffer& to);

/// A reshape for layouts that differ.
Block reshape_through_shared(const Buffer& from, const Buffer& to, Kernel& kernel);

}  // namespace tlt
