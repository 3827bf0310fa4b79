#include <algorithm>
#include <span>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/dataflow.h"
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

/// Whether the statements use nothing of a tile but one box, and that whole.
bool keep_to(const Region& box, const Block& statements) {
  bool keeps =
      std::ranges::count(element_accesses(statements), box.buffer, &ElementAccess::buffer) == 0;
  walk(statements, [&](const Stmt& stmt) {
    for (const Region* region : regions_of(stmt))
      keeps &= region->buffer != box.buffer || *region == box;
  });
  return keeps;
}

/// Gives a tile to each box through which results leave, once an operand's tile is free.
void split_last_boxes(const Buffer& tile, Kernel& kernel) {
  const auto is_fixed = [](const Range& range) { return range.start.constant() && !range.end; };
  Block& body = kernel.body;
  for (auto stmt = body.end(); stmt != body.begin();) {
    if (!effects_of(*--stmt).writes.contains(tile.name)) continue;
    const Copy* copy = kernel.copy_between(*stmt, Space::Fragment, Space::Shared);
    if (copy == nullptr || copy->atomic || !std::ranges::all_of(copy->target.ranges, is_fixed) ||
        copy->target == tile.whole() || count_readers(Block(body.begin(), stmt), tile.name) == 0 ||
        !keep_to(copy->target, Block(stmt, body.end())))
      return;
    Buffer& next = kernel.add_buffer_like(copy->target, "", Space::Shared);
    next.location = tile.location;
    Block rest(stmt, body.end());
    update(rest, [&](Stmt& user) {
      for (Region* region : regions_of(user)) {
        if (region->buffer == tile.name) *region = next.whole();
      }
    });
    std::ranges::move(rest, stmt);
  }
}

}  // namespace

void split_lives(Kernel& kernel, Context& /*context*/) {
  for (size_t i = 0, count = kernel.buffers.size(); i < count; ++i) {
    const Buffer& tile = kernel.buffers[i];
    bool is_first = true;
    if (tile.space != Space::Shared || tile.layout || tile.transient) continue;
    if (is_closed(kernel.body, tile)) split_in(kernel.body, tile, is_first, kernel);
    split_last_boxes(tile, kernel);
  }
}

}  // namespace tlt
