#include <algorithm>
#include <limits>
#include <map>

#include "analysis/dataflow.h"
#include "passes/placement/passes.h"
#include "passes/placement/vacate_tiles.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

/// A full and a free barrier for each slot of a ring.
constexpr int64_t kBarrierBytes = 16;

/// The positions, among the kernel's statements in order, of a tile's first and last use.
struct Life {
  size_t first = 0;
  size_t last = std::numeric_limits<size_t>::max();

  [[nodiscard]] bool overlaps(const Life& other) const {
    return first <= other.last && other.first <= last;
  }
};

using Lives = std::map<std::string, Life>;

/// Whether a tile has no use outside `block`, and is transient or set whole by its first use.
bool is_temporary_of(const Block& block, const std::string& tile, const Kernel& kernel) {
  const auto first =
      std::ranges::find_if(block, [&](const Stmt& stmt) { return names_in(stmt).contains(tile); });
  if (first == block.end()) return false;
  const auto* copy = first->as<Copy>();
  const bool sets = (copy != nullptr && copy->target == kernel.buffer(tile).whole() &&
                     !own_effects(*first).reads.contains(tile)) ||
                    (first->as<Reduce>() != nullptr && first->as<Reduce>()->scratch == tile);
  return (sets || kernel.buffer(tile).transient) &&
         count_readers(block, tile) == count_readers(kernel.body, tile) &&
         count_writers(block, tile) == count_writers(kernel.body, tile);
}

/// A tile lives through each outermost statement that uses it. With `tightly`, one that an inner
/// block sets afresh lives only there.
void add_lives(const Block& block, const Kernel& kernel, bool tightly, size_t& position,
               Lives& lives) {
  const bool is_outermost = &block == &kernel.body;
  Names own;
  for (const std::string& name : names_in(block)) {
    const Buffer* tile = kernel.find_buffer(name);
    if (tile != nullptr && tile->space == Space::Shared &&
        (is_outermost || is_temporary_of(block, name, kernel)))
      own.insert(name);
  }
  Lives here;
  for (const Stmt& stmt : block) {
    const size_t first = ++position;
    for (const Block* inner : blocks_of(stmt)) {
      if (tightly) add_lives(*inner, kernel, tightly, position, lives);
    }
    for (const std::string& name : names_in(stmt)) {
      if (own.contains(name)) here.try_emplace(name, Life{first}).first->second.last = position;
    }
  }
  lives.merge(here);  // Keeps the shorter lives that inner blocks have added.
}

Lives lives_of(const Kernel& kernel, bool tightly) {
  Lives lives;
  size_t position = 0;
  add_lives(kernel.body, kernel, tightly, position, lives);
  for (const Copy* copy : find_all<Copy>(kernel.body)) lives[copy->staging] = {};
  for (const Buffer& tile : kernel.buffers) {
    if (tile.ring > 0 || tile.ahead > 0 || tile.alternates) lives[tile.name] = {};
  }
  return lives;
}

/// TMA and wgmma swizzle by absolute address, so a swizzled tile must start where the pattern does.
/// TMA writes whole lines of 128 bytes.
int64_t alignment_of(const Buffer& tile, const Target& target) {
  const bool by_address = target.tensor_copies && tile.layout && tile.layout->swizzle().phases > 1;
  return by_address ? 1024 : tile.ring > 0 ? 128 : 16;
}

int64_t usable_bytes(const Kernel& kernel, const Context& context) {
  int64_t bytes = context.shared_bytes();
  for (const Buffer& tile : kernel.buffers) bytes -= tile.ring * kBarrierBytes;
  return bytes;
}

void place(const std::vector<Buffer*>& tiles, Lives lives, const Target& target) {
  std::vector<const Buffer*> placed;  // In order of offset.
  for (Buffer* tile : tiles) {
    tile->offset = 0;
    for (const Buffer* other : placed) {
      if (!lives[tile->name].overlaps(lives[other->name]) ||
          tile->offset + tile->bytes() <= other->offset)
        continue;
      tile->offset = std::max(
          tile->offset, round_up(other->offset + other->bytes(), alignment_of(*tile, target)));
    }
    placed.insert(std::ranges::upper_bound(placed, tile->offset, {}, &Buffer::offset), tile);
  }
}

}  // namespace

void plan_shared(Kernel& kernel, Context& context) {
  std::vector<Buffer*> tiles;
  for (Buffer& buffer : kernel.buffers) {
    if (buffer.space == Space::Shared) tiles.push_back(&buffer);
  }
  std::ranges::stable_sort(tiles, std::greater(), &Buffer::bytes);

  for (const For* loop : find_all<For>(kernel.body)) {
    for (Buffer* tile : tiles) tile->transient |= is_temporary_of(loop->body, tile->name, kernel);
  }

  const int64_t usable = usable_bytes(kernel, context);
  place(tiles, lives_of(kernel, false), context.target);
  // Tiles that share bytes inside a loop cost barriers in every step, so that is the last resort.
  if (planned_shared_bytes(kernel) > usable) place(tiles, lives_of(kernel, true), context.target);
  if (planned_shared_bytes(kernel) > usable) {
    const std::string message =
        cat(kernel.location, "the kernel needs ", planned_shared_bytes(kernel),
            " bytes of shared memory (",
            join(tiles, ", ",
                 [](const Buffer* tile) { return cat("`", tile->name, "` ", tile->bytes()); }),
            "); ", context.target.name, " has ", usable, ". Use smaller tiles or fewer stages.");
    throw SharedOverflow(message, planned_shared_bytes(kernel));
  }
}

int64_t planned_shared_bytes(const Kernel& kernel) {
  int64_t end = 0;
  for (const Buffer& tile : kernel.buffers) {
    if (tile.offset >= 0) end = std::max(end, tile.offset + tile.bytes());
  }
  return round_up(end, 16);
}

int64_t spare_shared_bytes(const Kernel& kernel, const Context& context) {
  int64_t spare = usable_bytes(kernel, context) - kBarrierBytes;
  int64_t unpadded = 0;  // A ring that is smaller than any swizzle's pattern comes last.
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space != Space::Shared) continue;
    spare -= round_up(tile.bytes(), 1024);
    if (tile.ring > 0 && tile.bytes() < 1024) unpadded = 1024 - tile.bytes();
  }
  return spare + unpadded;
}

}  // namespace tlt
