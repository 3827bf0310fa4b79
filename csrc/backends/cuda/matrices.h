// stmatrix and ldmatrix. In one instruction a warp stores 16 x 16 elements of an accumulator to
// shared memory, or loads up to four matrices of 8 rows of 16 bytes, which it can transpose if
// their elements have 16 bits.
#pragma once

#include <optional>

#include "lowering/threads.h"

namespace tlt {

/// The dimension of an accumulator that its instruction takes for the columns. It is 0 after a gemm
/// that was turned.
int column_dimension(const Buffer& fragment);

/// If a fragment lies as an accumulator does, with no replicas: how many of those columns a warp
/// holds of each run of 16 rows. Otherwise 0.
int64_t columns_of_warp(const Buffer& fragment, int warps);

/// The element that this warp's first lane holds in a register.
SplitIndex warp_corner(const Threads& threads, const Layout& layout, const Expr& register_index);

/// The place in memory, from that corner, whose address a lane passes to stmatrix: its row, and
/// its index along the row.
Exprs matrix_row(const Expr& lane, bool transposed);

/// A copy from an accumulator to a 16-bit shared tile, or nothing for any other copy.
std::optional<Block> lower_matrix_store(const Copy& copy, Threads& threads);

/// A copy from a shared tile to the operand of an mma.sync, or nothing for any other copy.
std::optional<Block> lower_matrix_load(const Copy& copy, Threads& threads);

}  // namespace tlt
