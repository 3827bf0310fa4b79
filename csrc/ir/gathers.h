// A gather is a copy whose source has each row at a place of its own. Its starts may mention
// `$tile_row()`, the number of the tile's row:
//
//     copy x[index[$tile_row()] - $tile_row() +: 128, 0 +: 64] -> tile
//
// As in any region, a row's number is added to its start, so row i of the tile is x[index[i], :].
// A scatter has such a target.
#pragma once

#include "ir/stmt.h"

namespace tlt {

Expr tile_row();

bool varies_by_row(const Expr& start);
bool is_gathered(const Region& region);

/// A start, for one row.
Expr at_row(const Expr& start, const Expr& row);

}  // namespace tlt
