#include "backends/cpu/copy_lifetime.h"

#include "analysis/dataflow.h"

namespace tlt::cpu {

std::vector<size_t> readers_of_copy(const Kernel& kernel, const Block& block, size_t position) {
  const Copy& copy = *block[position].as<Copy>();
  const Buffer& tile = kernel.buffer(copy.target.buffer);
  if (tile.space == Space::Global || copy.target != tile.whole()) return {};

  int uses_elsewhere = count_uses(kernel.body, tile.name) - 1;  // The copy is one use.

  Names unchanged = own_effects(block[position]).reads;  // With those that its indices load.
  unchanged.insert(tile.name);
  std::vector<size_t> readers;
  for (size_t later = position + 1; later < block.size(); ++later) {
    const Effects effects = with_aliases(effects_of(block[later]), kernel);
    if (intersect(effects.writes, unchanged)) break;
    if (!effects.reads.contains(tile.name)) continue;
    readers.push_back(later);
    uses_elsewhere -= count_uses({block[later]}, tile.name);
  }
  return uses_elsewhere == 0 ? readers : std::vector<size_t>{};
}

const Copy* sole_copy_into(const Kernel& kernel, const std::string& tile) {
  if (count_writers(kernel.body, tile) != 1) return nullptr;
  for (const Copy* copy : find_all<Copy>(kernel.body)) {
    if (copy->target == kernel.buffer(tile).whole() && !copy->atomic) return copy;
  }
  return nullptr;
}

void fill_twins(Kernel& kernel, const Twins& twins) {
  Names dropped;
  replace_all<Copy>(kernel.body, [&](const Stmt& stmt) -> Block {
    const Copy& copy = *stmt.as<Copy>();
    const std::string& tile = copy.target.buffer;
    Block block;
    for (auto [twin, end] = twins.equal_range(tile); twin != end; ++twin)
      block.push_back({Copy{copy.source, kernel.buffer(twin->second).whole()}});
    if (!block.empty() && count_readers(kernel.body, tile) == 0) {
      dropped.insert(tile);
    } else {
      block.push_back(stmt);
    }
    return block;
  });
  std::erase_if(kernel.buffers, [&](const Buffer& tile) { return dropped.contains(tile.name); });
}

}  // namespace tlt::cpu
