// Bounds of expressions over the iterations of a parallel loop, as expressions of the rest.
#pragma once

#include "ir/program.h"

namespace tlt {

/// A condition free of `indices` which holds wherever `condition` holds for any of their values.
/// For `64 * step + j >= keys` over j < 64 it is `64 * step + 63 >= keys`. At worst it is true.
Expr holds_somewhere(const Expr& condition, const std::vector<Index>& indices);

/// Whether indices lie inside a buffer, with the parts that always hold left out.
Expr in_range(const Buffer& buffer, const Exprs& indices);

/// The buffer with its sizes clamped to the region's `until` ends, for bounds checks.
Buffer cut_at_ends(Buffer buffer, const Region& region);

/// The offset of a global tensor's element, as an int64.
Expr tensor_offset(const Buffer& tensor, const Exprs& indices);

/// The dimension of a region's tile along which a global tensor has stride 1, or -1.
int contiguous_dimension(const Buffer& tensor, const Region& region);

/// The dimensions that a view of at most `rank` can leave out, if there are enough. The region has
/// one index in each, which then counts in the next dimension, as the strides allow.
std::optional<std::vector<int>> folded_dimensions(const Buffer& tensor, const Region& region,
                                                  int rank);

/// The largest power of two, up to 16, that divides the byte address of every row of a region
/// along its contiguous dimension.
int row_alignment(const Buffer& tensor, const Region& region);

}  // namespace tlt
