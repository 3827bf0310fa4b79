#include <algorithm>

#include "analysis/dataflow.h"
#include "passes/placement/passes.h"
#include "schedule/passes.h"

namespace tlt {

void alternate_tiles(Kernel& kernel, Context& context) {
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr) return;
    for (auto writer = loop->body.begin(); writer != loop->body.end(); ++writer) {
      const Copy* copy = kernel.copy_between(*writer, Space::Fragment, Space::Shared);
      if (copy == nullptr) continue;
      Buffer& tile = kernel.own_buffer(copy->target.buffer);
      const auto readers = std::count_if(writer, loop->body.end(), [&](const Stmt& later) {
        return own_effects(later).reads.contains(tile.name);
      });
      if (copy->target != tile.whole() || count_writers(kernel.body, tile.name) != 1 ||
          readers == 0 || readers != count_readers(kernel.body, tile.name))
        continue;
      if (tile.bytes() % 1024 != 0 || tile.bytes() > spare_shared_bytes(kernel, context)) {
        context.note(writer->location, "declined a second slot for `", tile.name, "`: ",
                     tile.bytes() % 1024 != 0 ? "its size is no multiple of 1024 bytes"
                                              : "shared memory is full");
        continue;
      }
      tile.alternates = true;
      context.note(writer->location, "`", tile.name, "` has two slots, which saves a barrier");
    }
  });
}

}  // namespace tlt
