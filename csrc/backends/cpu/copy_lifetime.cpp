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

}  // namespace tlt::cpu
