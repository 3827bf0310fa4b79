// The tiles, and the threads that share them, that suit each kind of processor's instructions.
#pragma once

#include <vector>

#include "target/target.h"
#include "tuning/problem.h"

namespace tlt {

/// wgmma takes 64 rows at least, but as few as 8 columns. So a product with this many rows or fewer
/// is transposed.
inline constexpr int kFewColumns = 32;

/// Sets `block_m`, `block_n`, `threads` and, for a product, `block_k`. Largest first.
std::vector<Configuration> tile_shapes(const Problem& problem, const Target& target);

/// Sets attention's `block_k` and `block_v`, which leave no choice.
Configuration with_head_sizes(Configuration configuration, const Problem& problem,
                              const Target& target);

}  // namespace tlt
