#include "backends/cuda/insert_fences.h"

#include <utility>

#include "analysis/effects.h"

namespace tlt {
namespace {

/// One fence serves all the stores since the last barrier, so it goes just before the next.
/// `unfenced` says whether there may be such stores, before the block and after it.
void fence_before_barriers(Block& block, const Names& operands, bool& unfenced) {
  Block result;
  for (Stmt& stmt : block) {
    if (stmt.as<Barrier>() != nullptr && std::exchange(unfenced, false)) {
      result.push_back(evaluate("fence_async"));
    }
    const bool before = unfenced;
    for (Block* inner : blocks_of(stmt)) {
      bool inside = before;
      if (stmt.as<For>() != nullptr) {  // An iteration also starts where the last one ended.
        Block trial = *inner;
        fence_before_barriers(trial, operands, inside);
        inside = inside || before;
      }
      fence_before_barriers(*inner, operands, inside);
      unfenced = unfenced || inside;
    }
    unfenced = unfenced || intersect(own_effects(stmt).writes, operands);
    result.push_back(std::move(stmt));
  }
  block = std::move(result);
}

}  // namespace

void insert_fences(Kernel& kernel, Context& /*context*/) {
  Names operands;
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm == nullptr || !gemm->plan->asynchronous) return;
    for (const Region* operand : {&gemm->a, &gemm->b}) {
      const Buffer& tile = kernel.buffer(operand->buffer);
      if (tile.space == Space::Shared && tile.ring == 0) operands.insert(tile.name);
    }
  });
  bool unfenced = false;
  fence_before_barriers(kernel.body, operands, unfenced);
}

}  // namespace tlt
