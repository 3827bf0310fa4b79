#include "passes/forms/split_tiles.h"

#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// The width of the part that starts at each column.
using TileParts = std::map<int64_t, int64_t>;

/// Whether a statement that takes all of a tile's columns can be repeated for each part.
bool is_divisible(const Stmt& stmt, const Buffer& tile) {
  const auto* copy = stmt.as<Copy>();
  return stmt.as<Fill>() != nullptr ||
         (copy != nullptr && copy->source.buffer != copy->target.buffer &&
          copy->source.shape() == tile.shape());
}

/// Empty unless the parts cover the tile, and every use keeps to one or can be divided.
TileParts parts_of(const Buffer& tile, const Kernel& kernel) {
  const int64_t width = tile.shape()[1];
  bool splits =
      std::ranges::count(element_accesses(kernel.body), tile.name, &ElementAccess::buffer) == 0;
  TileParts parts;
  walk(kernel.body, [&](const Stmt& stmt) {
    for (const Region* region : regions_of(stmt)) {
      if (region->buffer != tile.name) continue;
      const auto& [start, extent, end] = region->ranges[1];
      if (!start.constant() || !extent) {
        splits = false;
      } else if (extent.is(width)) {
        splits = splits && is_divisible(stmt, tile);
      } else {
        splits = splits && extent.is(parts.emplace(start->integer, extent->integer).first->second);
      }
    }
  });
  int64_t covered = 0;
  for (const auto& [start, extent] : parts) covered = start == covered ? covered + extent : -1;
  return splits && covered == width ? parts : TileParts();
}

void split(const Buffer& tile, const TileParts& parts, Kernel& kernel) {
  std::map<int64_t, std::string> names;
  for (const auto& [start, extent] : parts) {
    names[start] =
        kernel
            .add_buffer(tile.name + "_part", Space::Shared, tile.dtype(), {tile.shape()[0], extent})
            .name;
  }
  const auto redirected = [&](Stmt stmt) {
    for (Region* region : regions_of(stmt)) {
      if (region->buffer == tile.name)
        region->buffer = names.at(std::exchange(region->ranges[1].start, 0)->integer);
    }
    return stmt;
  };
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    const auto is_wide = [&](const Region* each) {
      return each->buffer == tile.name && each->ranges[1].extent == tile.sizes[1];
    };
    if (std::ranges::none_of(regions_of(stmt), is_wide)) return {redirected(std::move(stmt))};
    Block pieces;
    for (const auto& [start, extent] : parts) {
      Stmt piece = stmt;
      for (Region* region : regions_of(piece))
        *region = region->slice(static_cast<int>(region->shape().size()) - 1, start, extent);
      pieces.push_back(redirected(std::move(piece)));
    }
    return pieces;
  });
}

}  // namespace

void split_tiles(Kernel& kernel, Context& context) {
  Names operands;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body))
    operands.insert({gemm->a.buffer, gemm->b.buffer});
  for (const std::string& name : operands) {
    const Buffer& tile = kernel.buffer(name);
    if (tile.space != Space::Shared || tile.rank() != 2 || tile.layout ||
        is_power_of_two(tile.shape()[1]))
      continue;
    const TileParts parts = parts_of(tile, kernel);
    if (parts.empty()) continue;
    context.note(tile.location, "each of the ", parts.size(), " parts of `", name, "` is a tile");
    split(tile, parts, kernel);
    kernel.remove_buffer(name);
  }
}

}  // namespace tlt
