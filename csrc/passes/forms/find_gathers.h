#pragma once

#include <optional>

#include "passes/context.h"

namespace tlt {

/// A loop that loads a tile's rows from places of their own becomes a copy (ir/gathers.h). That
/// moves vectors, and can run ahead of its step like any other:
///
///     parallel i < 128, j < 64 {           =>  copy x[index[$tile_row()] - $tile_row() +: 128,
///       tile[i, j] = x[index[i], k + j]               k +: 64] -> tile
///     }
///
/// Ensures: it is so wherever such a loop fills a whole tile, and the places come from
/// tensors that the kernel only reads. The same holds the other way, for a scatter.
void find_gathers(Kernel& kernel, Context& context);

/// That copy, for one loop.
std::optional<Copy> gather_of(const Parallel& loop, const Kernel& kernel);

/// A loop's load of a tensor, with `change` applied to the index that follows the loop's rows.
/// Nothing if it has no such index that can be negative.
Expr with_other_row(const Expr& element, const Parallel& loop,
                    const std::function<Expr(const Expr&)>& change);

/// A store's value, less a cast that a copy to its buffer would make anyway.
Expr copied_value(const Store& store, const Kernel& kernel);

}  // namespace tlt
