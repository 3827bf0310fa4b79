// A statement reads what it needs before it writes. Threads and vector lanes go through a tile in
// no fixed order, so whatever a statement could overwrite too soon is first set aside:
//
//     copy t[0 +: 63] -> t[1 +: 63]      =>      copy t[0 +: 63] -> t_before
//                                                copy t_before -> t[1 +: 63]
//
// The iterations of a parallel loop are independent by the author's promise, but a caller who
// passes one tensor under two names could break that promise. Such a loop's loads go first too.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `hoist_conditions`.
/// Ensures: no copy or reduction overwrites an element that it has yet to read, and no
/// tile operation or loop changes what its positions, bounds or value are loaded from.
/// Throws a UserError where loads cannot go first: they are too many, or stand in an inner loop.
void read_first(Kernel& kernel, Context& context);

}  // namespace tlt
