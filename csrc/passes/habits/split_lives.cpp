#include <algorithm>
#include <span>
#include <utility>

#include "analysis/effects.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"

namespace tlt {
namespace {

bool sets_whole(const Stmt& stmt, const Buffer& tile) {
  const auto* copy = stmt.as<Copy>();
  const auto* fill = stmt.as<Fill>();
  return !own_effects(stmt).reads.contains(tile.name) &&
         ((copy != nullptr && !copy->atomic && copy->target == tile.whole()) ||
          (fill != nullptr && fill->target == tile.whole()));
}

/// Whether the statements see no value that the tile had before them, and set none in part.
bool is_closed(std::span<const Stmt> statements, const Buffer& tile) {
  for (const Stmt& stmt : statements) {
    if (sets_whole(stmt, tile)) return true;
    const auto is_open = [&](const Block* inner) { return !is_closed(*inner, tile); };
    if (own_effects(stmt).touches(tile.name) || std::ranges::any_of(blocks_of(stmt), is_open))
      return false;
  }
  return true;
}

/// Requires: the block is closed, and nothing after it sees what it leaves in the tile.
void split_in(Block& block, const Buffer& tile, bool& is_first, Kernel& kernel) {
  const auto sets = [&](const Stmt& stmt) { return sets_whole(stmt, tile); };
  for (auto stmt = block.begin(); stmt != block.end();) {
    if (!sets(*stmt)) {
      for (Block* inner : blocks_of(*stmt++)) split_in(*inner, tile, is_first, kernel);
      continue;
    }
    auto end = std::find_if(stmt + 1, block.end(), sets);
    if (is_closed({stmt + 1, end}, tile)) end = stmt + 1;
    if (!std::exchange(is_first, false)) {
      Buffer& next = kernel.add_buffer_like(tile.whole(), "", Space::Shared);
      next.location = tile.location;
      std::for_each(stmt, end, [&](Stmt& user) { rename_buffer(user, tile.name, next.name); });
    }
    stmt = end;
  }
}

}  // namespace

void split_lives(Kernel& kernel, Context& /*context*/) {
  for (size_t i = 0, count = kernel.buffers.size(); i < count; ++i) {
    const Buffer& tile = kernel.buffers[i];
    bool is_first = true;
    if (tile.space == Space::Shared && !tile.layout && !tile.transient &&
        is_closed(kernel.body, tile))
      split_in(kernel.body, tile, is_first, kernel);
  }
}

}  // namespace tlt
