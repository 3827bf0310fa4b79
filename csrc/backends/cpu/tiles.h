// Where a buffer's elements lie on the CPU, and loops over them.
#pragma once

#include <functional>

#include "passes/layouts/tile_loops.h"
#include "target/target.h"

namespace tlt::cpu {

inline constexpr int64_t kCacheLine = 64;

/// How many 32-bit values a vector register holds.
inline int lanes_of(const Target& target) { return target.vector_bytes / 4; }

/// The type in which a tile keeps values of `type`: nothing is narrower than a lane.
DType widened(DType type);

/// Makes dimension `inner` contiguous, with room for a multiple of `multiple` elements. A row of an
/// even number of cache lines is padded by one, so that a column uses every cache set.
void lay_out(Buffer& tile, int inner, int64_t multiple = 1);

/// Whether a tile is one that `pair_operands` made. Only those have a layout before `orient_tiles`,
/// and a narrow type after `widen_tiles`.
bool holds_pairs(const Buffer& tile);

/// Lays a tile of pairs out across them: each two indices of `depth_dimension` share one row, in
/// which their elements alternate.
void interleave(Buffer& tile, int depth_dimension, int64_t multiple);
/// That dimension, or -1 for any other buffer.
int interleaved_dimension(const Buffer& tile);

/// In elements. A tile without a layout is dense and row-major. In an interleaved dimension, they
/// hold for even indices.
Expr stride_of(const Buffer& buffer, int dimension);
Expr offset_of(const Buffer& buffer, const Exprs& indices);

/// The dimension of the region's tile along which elements, or their pairs, are contiguous, or -1.
int inner_dimension(const Kernel& kernel, const Region& region);

Stmt store_to(const Kernel& kernel, const Region& region, const Exprs& within, const Expr& value);

/// A parallel loop over `shape`, or for an empty shape its one iteration.
Stmt for_each_element(Kernel& kernel, const std::vector<int64_t>& shape,
                      const std::function<Stmt(const Exprs& indices)>& body);

/// A serial loop, or its body alone where it runs once.
Block for_each_step(Kernel& kernel, const std::string& hint, const Expr& start, const Expr& end,
                    const std::function<Block(const Expr& index)>& body);

}  // namespace tlt::cpu
