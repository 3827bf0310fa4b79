// ldmatrix: a warp loads up to four matrices of 8 rows of 16 bytes in one instruction, and can
// transpose those of 16-bit elements.
#pragma once

#include <optional>

#include "lowering/threads.h"

namespace tlt {

/// A copy from a shared tile to the operand of an mma.sync, or nothing for any other copy.
std::optional<Block> lower_matrix_load(const Copy& copy, Threads& threads);

}  // namespace tlt
