#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"
#include "passes/meaning/own_values.h"

namespace tlt {
namespace {

bool clears(const Stmt& stmt, const Buffer& tile) {
  return stmt.as<Fill>() != nullptr && stmt.as<Fill>()->target == tile.whole();
}

/// The slot that a statement loads whole, or nothing.
Expr slot_set_by(const Stmt& stmt, const Buffer& tile) {
  const auto* copy = stmt.as<Copy>();
  if (copy == nullptr || copy->atomic || own_effects(stmt).reads.contains(tile.name)) return {};
  Region slot = tile.whole();
  slot.ranges[0] = {copy->target.ranges[0].start};
  const bool is_fixed = own_effects({Evaluate{slot.ranges[0].start}}).reads.empty();
  return is_fixed && copy->target == slot ? slot.ranges[0].start : Expr();
}

bool keeps_to(const Expr& slot, const Stmt& stmt, const Buffer& tile) {
  bool keeps = true;
  walk(stmt, [&](const Stmt& inner) {
    for (const Region* region : regions_of(inner))
      keeps &= region->buffer != tile.name || region->ranges[0] == Range{slot};
  });
  return keeps;
}

/// Whether each use of the tile is of the slot that was set last, in the same run of a block.
bool uses_newest_slot(const Block& block, const Buffer& tile) {
  Expr slot;
  return std::ranges::all_of(block, [&](const Stmt& stmt) {
    if (!effects_of(stmt).touches(tile.name) || (!slot && clears(stmt, tile))) return true;
    if (const Expr next = slot_set_by(stmt, tile)) slot = next;
    if (slot) return keeps_to(slot, stmt, tile);
    return !own_effects(stmt).touches(tile.name) &&
           std::ranges::all_of(blocks_of(stmt),
                               [&](const Block* inner) { return uses_newest_slot(*inner, tile); });
  });
}

/// Two roles have their own names for one slot, so the lets of plain arithmetic are written out.
Block without_lets(Block block, Substitution values = {}) {
  for (Stmt& stmt : block) {
    substitute_operands(stmt, values);
    for (Block* inner : blocks_of(stmt)) *inner = without_lets(std::move(*inner), values);
    const auto* let = stmt.as<Let>();
    if (let != nullptr && is_arithmetic(let->value) && is_short(let->value))
      values[let->name] = let->value;
  }
  return block;
}

}  // namespace

void drop_slots(Kernel& kernel, Context& context) {
  const Block spelt_out = without_lets(kernel.body);
  const std::vector<ElementAccess> accesses = element_accesses(kernel.body);
  for (Buffer& tile : kernel.buffers) {
    if (tile.space != Space::Shared || tile.rank() < 2 || tile.layout ||
        std::ranges::count(accesses, tile.name, &ElementAccess::buffer) > 0 ||
        !uses_newest_slot(spelt_out, tile))
      continue;
    context.note(tile.location, "the compiler chooses the slots of `", tile.name, "`");
    rewrite(kernel.body, [&](Stmt stmt) -> Block {
      if (clears(stmt, tile)) return {};
      for (Region* region : regions_of(stmt)) {
        if (region->buffer == tile.name) region->ranges.erase(region->ranges.begin());
      }
      return {std::move(stmt)};
    });
    tile.sizes.erase(tile.sizes.begin());
  }
}

}  // namespace tlt
