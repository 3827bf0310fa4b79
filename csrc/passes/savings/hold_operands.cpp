#include <algorithm>

#include "analysis/dataflow.h"
#include "passes/layouts/gemm_plans.h"
#include "passes/savings/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// What a kernel may spend on held tiles.
class Budget {
 public:
  Budget(const Kernel& kernel, const Context& context) : kernel_(kernel), context_(context) {}

  [[nodiscard]] int64_t registers_for(const Buffer& tile) const {
    const Target& target = context_.target;
    if (!is_scarce()) return tile.bytes() / 4 / kernel_.thread_count();
    // Warps beyond those that the rows need split the columns, and hold the same rows.
    const int64_t warps = std::min<int64_t>(context_.warps(kernel_), ceil_div(tile.shape()[0], 16));
    return tile.bytes() / 4 / target.lanes / warps;
  }

  /// Each tile may take a quarter of a thread's registers. Beyond four warps, they share SIMDs and
  /// have half as many. Where registers are scarce, that is for all tiles, while shared memory
  /// lasts.
  bool spend(const Buffer& tile) {
    const int64_t registers = registers_for(tile);
    const bool fits = is_scarce() && shared_bytes() <= context_.shared_bytes()
                          ? spent_ + registers <= 64
                          : registers <= (context_.warps(kernel_) <= 4 ? 128 : 64);
    if (fits) spent_ += registers;
    return fits;
  }

 private:
  /// Without TMA or AGPRs, a wave's one set of registers also carries the next step's tiles.
  [[nodiscard]] bool is_scarce() const {
    return context_.target.agprs == 0 && !context_.target.async_copies;
  }
  [[nodiscard]] int64_t shared_bytes() const {
    int64_t bytes = 0;
    for (const Buffer& tile : kernel_.buffers)
      bytes += tile.space == Space::Shared ? tile.bytes() : 0;
    return bytes;
  }

  const Kernel& kernel_;
  const Context& context_;
  int64_t spent_ = 0;
};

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
void hold_after_landing(Kernel& kernel, Block& block, size_t position, const Buffer& tile) {
  const Region held = kernel.add_buffer_like(tile.whole(), "_held", Space::Fragment).whole();
  update(block, [&](Stmt& stmt) {
    if (auto* gemm = stmt.as<Gemm>(); gemm != nullptr && gemm->a == tile.whole()) gemm->a = held;
  });
  block.insert(block.begin() + static_cast<ptrdiff_t>(position) + 1,
               {Copy{tile.whole(), held}, block[position].location});
}

void hold_within(Block& block, Kernel& kernel, Budget& budget, Context& context) {
  const bool lands = context.target.tensor_copies;
  for (size_t position = 0; position < block.size(); ++position) {
    Stmt& stmt = block[position];
    // A pipelined loop's own tiles are loaded steps ahead.
    if (const auto* loop = stmt.as<For>(); loop == nullptr || loop->kind != For::Kind::Pipelined) {
      for (Block* inner : blocks_of(stmt)) hold_within(*inner, kernel, budget, context);
    }
    const Copy* copy = kernel.copy_between(stmt, Space::Global, Space::Shared);
    if (copy == nullptr) continue;
    Buffer& tile = kernel.own_buffer(copy->target.buffer);
    int uses = 0;
    for (const Stmt& other : block) uses += count_left_uses(other, tile);
    if (uses == 0 || repeats_operands(tile.dtype(), context.target)) continue;
    if ((!lands && uses != count_readers(kernel.body, tile.name)) ||
        count_writers(kernel.body, tile.name) != 1 || copy->target != tile.whole()) {
      context.note(stmt.location, "declined to hold `", tile.name,
                   "` in registers: it has other uses, or is filled in parts");
      continue;
    }
    if (budget.spend(tile)) {
      context.note(stmt.location, "`", tile.name, "` stays in registers");
      if (lands) {
        hold_after_landing(kernel, block, position, tile);
      } else {
        tile.space = Space::Fragment;
      }
    } else {
      context.note(stmt.location, "declined to hold `", tile.name, "` in registers: it needs ",
                   budget.registers_for(tile), " a thread");
    }
  }
}

}  // namespace

void hold_operands(Kernel& kernel, Context& context) {
  Budget budget(kernel, context);
  hold_within(kernel.body, kernel, budget, context);
}

}  // namespace tlt
