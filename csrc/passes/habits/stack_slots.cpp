#include <algorithm>

#include "ir/visit.h"
#include "layout/standard.h"
#include "passes/habits/passes.h"

namespace tlt {
namespace {

/// Whether gemms read the tile, and every tile operation but a whole fill keeps to one slot.
bool has_operands_in_slots(const Buffer& tile, const Kernel& kernel) {
  bool is_operand = false;
  bool keeps = true;
  walk(kernel.body, [&](const Stmt& stmt) {
    for (const Region* region : regions_of(stmt)) {
      if (region->buffer != tile.name) continue;
      is_operand |= stmt.as<Gemm>() != nullptr;
      keeps &= !region->ranges[0].extent || (stmt.as<Fill>() != nullptr && *region == tile.whole());
    }
  });
  return is_operand && keeps;
}

void stack(Buffer& tile, Block& body) {
  const Region all = tile.whole();
  const Expr rows = tile.sizes[1];
  tile.sizes = {tile.sizes[0] * rows, tile.sizes[2]};
  const auto stacked = [&](const Exprs& at) { return Exprs{at[0] * rows + at[1], at[2]}; };
  rewrite_exprs(body, [&](const Expr& expr) {
    const bool is_element = expr->op == Op::Load && expr->name == tile.name;
    return is_element ? with_operands(expr, stacked(expr->operands)) : expr;
  });
  update(body, [&](Stmt& stmt) {
    if (auto* store = stmt.as<Store>(); store != nullptr && store->buffer == tile.name)
      store->indices = stacked(store->indices);
    for (Region* region : regions_of(stmt)) {
      if (*region == all) {
        *region = tile.whole();
      } else if (region->buffer == tile.name) {
        region->ranges[1].start = region->ranges[0].start * rows + region->ranges[1].start;
        region->ranges.erase(region->ranges.begin());
      }
    }
  });
}

}  // namespace

void stack_slots(Kernel& kernel, Context& context) {
  for (Buffer& tile : kernel.buffers) {
    if (tile.space != Space::Shared || tile.rank() != 3 || tile.layout ||
        !is_narrow_float(tile.dtype()) || !has_operands_in_slots(tile, kernel))
      continue;
    const int element = size_in_bytes(tile.dtype());
    const int64_t panel = widest_panel(tile.shape()[2] * element);
    if (panel == 0 || tile.shape()[1] % 8 != 0) continue;
    context.note(tile.location, "the slots of `", tile.name, "` lie in panels, for wgmma");
    stack(tile, kernel.body);
    tile.layout = panel_layout(tile.shape(), 1, panel, element);
  }
}

}  // namespace tlt
