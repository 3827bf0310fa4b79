// Neighbouring blocks often load the same tile: two blocks of a product's row need the same rows of
// a. In a cluster each loads half of that tile, and TMA delivers both halves to both.
//
//     grid [x < X, y < Y]          =>      grid [pair < ceildiv(X, 2), y < Y] cluster 2
//                                            let x = min(pair * 2 + rank, X - 1)
//
// Where X is odd the last tile is computed twice, and both blocks store the same values.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `assign_rings`.
/// Ensures: if the options ask for a cluster and the kernel allows it, each ring whose source the
/// cluster's blocks share is `multicast`. Otherwise the report says why not.
void form_clusters(Kernel& kernel, Context& context);

Expr rank_in_cluster(int size);

}  // namespace tlt
