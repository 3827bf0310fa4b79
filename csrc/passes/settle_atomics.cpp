#include "passes/settle_atomics.h"

#include "ir/visit.h"
#include "passes/tile_loops.h"

namespace tlt {

void settle_atomics(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& stmt) {
    if (const auto* copy = stmt.as<Copy>();
        copy != nullptr && copy->atomic && kernel.space(copy->target) != Space::Global) {
      const bool is_local = kernel.space(copy->target) == Space::Local;
      stmt.node = loop_of(kernel, *copy, is_local ? Spread::Serial : Spread::Parallel).node;
    }
    auto* store = stmt.as<Store>();
    if (store == nullptr || !store->atomic || kernel.buffer(store->buffer).space == Space::Global)
      return;
    Buffer& target = kernel.own_buffer(store->buffer);
    if (target.space == Space::Local || context.target.platform == Platform::Cpu) {
      store->value =
          cast(load(target.name, target.dtype(), store->indices) + store->value, target.dtype());
      store->atomic = false;
    } else if (target.space == Space::Fragment) {
      context.note(stmt.location, "`", target.name, "` is in shared memory: threads add to it");
      target.space = Space::Shared;
      target.layout.reset();
    }
  });
}

}  // namespace tlt
