#include "passes/plan_shared.h"

#include <algorithm>
#include <limits>
#include <map>

#include "ir/visit.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

/// A full and a free barrier for each slot of a ring.
constexpr int64_t kBarrierBytes = 16;

/// The positions, among the kernel's outermost statements, of a tile's first and last use.
struct Life {
  size_t first = 0;
  size_t last = std::numeric_limits<size_t>::max();

  [[nodiscard]] bool overlaps(const Life& other) const {
    return first <= other.last && other.first <= last;
  }
};

std::map<std::string, Life> lives_of(const Kernel& kernel) {
  std::map<std::string, Life> lives;
  for (size_t position = 0; position < kernel.body.size(); ++position) {
    for (const std::string& name : names_in(kernel.body[position])) {
      lives.try_emplace(name, Life{position}).first->second.last = position;
    }
  }
  walk(kernel.body, [&](const Stmt& stmt) {
    if (const auto* copy = stmt.as<Copy>()) lives[copy->staging] = {};
  });
  for (const Buffer& tile : kernel.buffers) {
    if (tile.ring > 0 || tile.alternates) lives[tile.name] = {};
  }
  return lives;
}

/// Hardware swizzles by address, so there a pattern must start where it repeats.
/// The copy engine writes whole lines of 128 bytes.
int64_t alignment_of(const Buffer& tile, const Target& target) {
  const bool by_address = target.tensor_copies && tile.layout && tile.layout->swizzle().phases > 1;
  return by_address ? 1024 : tile.ring > 0 ? 128 : 16;
}

int64_t usable_bytes(const Kernel& kernel, const Context& context) {
  int64_t bytes = context.shared_bytes();
  for (const Buffer& tile : kernel.buffers) bytes -= tile.ring * kBarrierBytes;
  return bytes;
}

}  // namespace

void plan_shared(Kernel& kernel, Context& context) {
  std::map<std::string, Life> lives = lives_of(kernel);
  std::vector<Buffer*> tiles;
  for (Buffer& buffer : kernel.buffers) {
    if (buffer.space == Space::Shared) tiles.push_back(&buffer);
  }
  std::ranges::stable_sort(tiles, std::greater(), &Buffer::bytes);

  std::vector<const Buffer*> placed;  // In order of offset.
  for (Buffer* tile : tiles) {
    tile->offset = 0;
    for (const Buffer* other : placed) {
      if (!lives[tile->name].overlaps(lives[other->name]) ||
          tile->offset + tile->bytes() <= other->offset)
        continue;
      tile->offset = std::max(tile->offset, round_up(other->offset + other->bytes(),
                                                     alignment_of(*tile, context.target)));
    }
    placed.insert(std::ranges::upper_bound(placed, tile->offset, {}, &Buffer::offset), tile);
  }

  const int64_t usable = usable_bytes(kernel, context);
  if (planned_shared_bytes(kernel) > usable) {
    fail(kernel.location, "the kernel needs ", planned_shared_bytes(kernel),
         " bytes of shared memory (",
         join(tiles, ", ",
              [](const Buffer* tile) { return cat("`", tile->name, "` ", tile->bytes()); }),
         "); ", context.target.name, " has ", usable, ". Use smaller tiles or fewer stages.");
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
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space == Space::Shared) spare -= round_up(tile.bytes(), 1024);
  }
  return spare;
}

}  // namespace tlt
