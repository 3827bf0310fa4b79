// When a copy's source can stand in for the tile that it fills.
#pragma once

#include <vector>

#include "ir/program.h"

namespace tlt::cpu {

/// `block[position]` is a copy, and `block` a part of the kernel's body. Gives the positions of the
/// statements that read its target, if they could all read its source instead: the target is a
/// whole tile that nothing else writes or reads, and the source does not change before they end.
/// Otherwise gives none.
std::vector<size_t> readers_of_copy(const Kernel& kernel, const Block& block, size_t position);

}  // namespace tlt::cpu
