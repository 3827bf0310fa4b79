// When a copy's source can stand in for the tile that it fills.
#pragma once

#include <map>
#include <vector>

#include "ir/program.h"

namespace tlt::cpu {

/// `block[position]` is a copy, and `block` a part of the kernel's body. Gives the positions of the
/// statements that read its target, if they could all read its source instead: the target is a
/// whole tile that nothing else writes or reads, and the source does not change before they end.
/// Otherwise gives none.
std::vector<size_t> readers_of_copy(const Kernel& kernel, const Block& block, size_t position);

/// The copy that fills all of a tile, if no other statement writes to that tile.
const Copy* sole_copy_into(const Kernel& kernel, const std::string& tile);

/// For tiles that have such a copy, others that are to hold the same values in another form.
using Twins = std::multimap<std::string, std::string>;

/// Fills each twin from the same source as its tile, and drops a tile that nothing reads any more.
void fill_twins(Kernel& kernel, const Twins& twins);

}  // namespace tlt::cpu
