// A kernel's tile dataflow graph, for people: which operation makes each tile, and which use it.
#pragma once

#include <string>

#include "ir/program.h"

namespace tlt {

/// In Graphviz's language. A node is a tile operation or a global tensor, and a box is a loop or a
/// branch. A dashed edge reaches its reader in a later iteration.
std::string tile_graph(const Kernel& kernel);

}  // namespace tlt
