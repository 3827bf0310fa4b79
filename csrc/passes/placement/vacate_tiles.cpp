#include "passes/placement/vacate_tiles.h"

#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "analysis/effects.h"
#include "ir/gathers.h"

namespace tlt {
namespace {

/// A kernel that needs so much fits no GPU, and its author must hear of that.
constexpr int64_t kHopelessBytes = 256 << 10;
constexpr int64_t kSmallestBytes = 2048;

bool can_repeat(const Copy& copy, const Kernel& kernel) {
  const auto is_fixed = [&](const Range& range) {
    return is_stable(range.start, kernel) && (!range.end || is_stable(range.end, kernel));
  };
  return kernel.space(copy.source) == Space::Global && !copy.atomic &&
         copy.target == kernel.buffer(copy.target.buffer).whole() &&
         !changing_buffers(kernel).contains(copy.source.buffer) &&
         std::ranges::all_of(copy.source.ranges, is_fixed);
}

/// Has a statement that reads the tile load what it needs of it first.
Block with_own_load(Stmt stmt, const Copy& load, Kernel& kernel) {
  const std::string& tile = load.target.buffer;
  const std::vector<Region*> regions = regions_of(stmt);
  const auto reads = [&](const Region* each) { return each->buffer == tile; };
  const auto sole = std::ranges::find_if(regions, reads);
  const bool takes_box = std::ranges::count_if(regions, reads) == 1 && !is_gathered(load.source) &&
                         (*sole)->shape().size() == load.target.ranges.size();
  Region source = load.source;
  for (int i = 0; takes_box && i < std::ssize((*sole)->ranges); ++i)
    source = source.slice(i, (*sole)->ranges[i].start, (*sole)->ranges[i].extent->integer);
  const Buffer& held = kernel.add_buffer(tile + "_again", Space::Fragment,
                                         kernel.buffer(tile).dtype(), source.shape());
  if (takes_box) {
    **sole = held.whole();
  } else {
    rename_buffer(stmt, tile, held.name);
  }
  return {{Copy{source, held.whole()}}, std::move(stmt)};
}

void reload_in(Block& block, const Copy& load, Kernel& kernel) {
  Block result;
  for (Stmt& stmt : block) {
    const bool is_leaf = stmt.as<If>() == nullptr && stmt.as<For>() == nullptr;
    if (is_leaf && mentions(stmt, {load.target.buffer})) {
      const Location location = stmt.location;
      append(result, with_own_load(std::move(stmt), load, kernel));
      result.end()[-2].location = location;
      continue;
    }
    for (Block* inner : blocks_of(stmt)) reload_in(*inner, load, kernel);
    result.push_back(std::move(stmt));
  }
  block = std::move(result);
}

/// Returns whether it found the tile's one load, with every reader after it in the same block.
bool reload(Block& block, const std::string& tile, Kernel& kernel, int readers) {
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    for (Block* inner : blocks_of(*stmt)) {
      if (reload(*inner, tile, kernel, readers)) return true;
    }
    const auto* copy = stmt->as<Copy>();
    if (copy == nullptr || copy->target.buffer != tile || !can_repeat(*copy, kernel)) continue;
    Block rest(stmt + 1, block.end());
    if (count_readers(rest, tile) != readers) return false;
    reload_in(rest, *copy, kernel);
    block.erase(stmt, block.end());
    append(block, std::move(rest));
    return true;
  }
  return false;
}

/// Whether threads add to the tile, or all of them use one element.
bool must_be_shared(const Block& block, const std::string& tile) {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    if (stmt.as<Parallel>() != nullptr) {
      return std::ranges::any_of(find_all<Store>(stmt), [&](const Store* store) {
        return store->atomic && store->buffer == tile;
      });
    }
    const auto* store = stmt.as<Store>();
    return operands_mention(stmt, {tile}) || (store != nullptr && store->buffer == tile) ||
           std::ranges::any_of(blocks_of(stmt),
                               [&](const Block* inner) { return must_be_shared(*inner, tile); });
  });
}

}  // namespace

void vacate_tile(const std::string& name, Kernel& kernel, Context& context) {
  const bool reloads = count_writers(kernel.body, name) == 1 &&
                       reload(kernel.body, name, kernel, count_readers(kernel.body, name));
  Buffer& tile = kernel.own_buffer(name);
  context.note(tile.location, "`", name, "` does not fit in shared memory, so ",
               reloads ? "each of its readers loads it" : "it is in registers",
               ". Smaller tiles would be faster.");
  tile.space = Space::Fragment;
  tile.layout.reset();
  if (reloads) kernel.remove_buffer(name);
}

std::vector<std::string> tiles_to_vacate(
    const Kernel& kernel, int64_t needed,
    const std::function<int64_t(const std::vector<std::string>&)>& excess) {
  if (needed >= kHopelessBytes) return {};
  // A tile that no gemm reads costs least, and a right operand most, as every warp may need it all.
  std::map<std::string, int> cost;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body)) {
    cost[gemm->a.buffer] |= 1;
    cost[gemm->b.buffer] |= 2;
  }
  std::vector<const Buffer*> tiles;
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space == Space::Shared && tile.dense_bytes() >= kSmallestBytes &&
        !must_be_shared(kernel.body, tile.name))
      tiles.push_back(&tile);
  }
  std::ranges::stable_sort(tiles, {}, [&](const Buffer* tile) {
    return std::pair(cost[tile->name], -tile->dense_bytes());
  });

  std::vector<std::string> chosen;
  for (auto tile = tiles.begin(); tile != tiles.end() && needed > 0; ++tile) {
    chosen.push_back((*tile)->name);
    const int64_t now = excess(chosen);
    if (now > needed) chosen.pop_back();
    needed = std::min(needed, now);
  }
  if (needed > 0) return {};
  for (auto place = std::ssize(chosen) - 2; place >= 0; --place) {
    std::vector<std::string> fewer = chosen;
    fewer.erase(fewer.begin() + place);
    if (excess(fewer) == 0) chosen = fewer;
  }
  return chosen;
}

}  // namespace tlt
