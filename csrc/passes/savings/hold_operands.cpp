#include "analysis/dataflow.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

/// A quarter of a thread's registers. Beyond four warps, they share SIMDs and have half as many.
int64_t most_registers(int warps) { return warps <= 4 ? 128 : 64; }

int count_left_uses(const Stmt& stmt, const Buffer& tile, bool in_loop = false) {
  const auto* gemm = stmt.as<Gemm>();
  int count = static_cast<int>(in_loop && gemm != nullptr && gemm->a == tile.whole() &&
                               gemm->b.buffer != tile.name);
  for (const Block* block : blocks_of(stmt)) {
    for (const Stmt& inner : *block) {
      count += count_left_uses(inner, tile, in_loop || stmt.as<For>() != nullptr);
    }
  }
  return count;
}

/// TMA writes only shared memory, so the tile stays, and a copy takes it on to registers.
void hold_after_landing(Kernel& kernel, size_t position, const Buffer& tile) {
  const Region held = kernel.add_buffer_like(tile.whole(), "_held", Space::Fragment).whole();
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* gemm = stmt.as<Gemm>(); gemm != nullptr && gemm->a == tile.whole()) gemm->a = held;
  });
  kernel.body.insert(kernel.body.begin() + static_cast<ptrdiff_t>(position) + 1,
                     {Copy{tile.whole(), held}, kernel.body[position].location});
}

}  // namespace

void hold_operands(Kernel& kernel, Context& context) {
  const bool lands = context.target.tensor_copies;
  for (size_t position = 0; position < kernel.body.size(); ++position) {
    const Stmt& stmt = kernel.body[position];
    const Copy* copy = kernel.copy_between(stmt, Space::Global, Space::Shared);
    if (copy == nullptr) continue;
    Buffer& tile = kernel.own_buffer(copy->target.buffer);
    int uses = 0;
    for (const Stmt& other : kernel.body) uses += count_left_uses(other, tile);
    if (uses == 0) continue;
    if ((!lands && uses != count_readers(kernel.body, tile.name)) ||
        count_writers(kernel.body, tile.name) != 1 || copy->target != tile.whole()) {
      context.note(stmt.location, "declined to hold `", tile.name,
                   "` in registers: it has other uses, or is filled in parts");
      continue;
    }
    const int64_t registers = tile.bytes() / 4 / kernel.thread_count();
    if (registers <= most_registers(context.warps(kernel))) {
      context.note(stmt.location, "`", tile.name, "` stays in registers");
      if (lands) {
        hold_after_landing(kernel, position, tile);
      } else {
        tile.space = Space::Fragment;
      }
    } else {
      context.note(stmt.location, "declined to hold `", tile.name, "` in registers: it needs ",
                   registers, " a thread");
    }
  }
}

}  // namespace tlt
