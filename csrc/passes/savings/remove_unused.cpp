#include <algorithm>
#include <utility>

#include "passes/savings/passes.h"

namespace tlt {
namespace {

/// Goes backwards, adding to `used` the names that the kept statements mention.
void prune(Block& block, Names& used) {
  Block kept;
  for (; !block.empty(); block.pop_back()) {
    Stmt& stmt = block.back();
    if (auto* branch = stmt.as<If>(); branch != nullptr && branch->condition.constant()) {
      Block taken = std::move(branch->condition.is(1) ? branch->then : branch->otherwise);
      prune(taken, used);
      std::move(taken.rbegin(), taken.rend(), std::back_inserter(kept));
      continue;
    }
    if (const auto* let = stmt.as<Let>(); let != nullptr && used.erase(let->name) == 0) continue;
    const std::vector<Block*> inner = blocks_of(stmt);
    for (Block* each : inner) {
      Names used_inside;
      prune(*each, used_inside);
      used.merge(used_inside);
    }
    if (inner.empty()) {
      used.merge(names_in(stmt));
    } else if (std::ranges::all_of(inner, &Block::empty)) {
      continue;
    }
    for (const Expr* expr : exprs_of(stmt)) used.merge(names_in(*expr));
    kept.push_back(std::move(stmt));
  }
  block.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

}  // namespace

void remove_unused(Kernel& kernel, Context& /*context*/) {
  Names used;
  Names used_by_producer;
  prune(kernel.body, used);
  prune(kernel.producer, used_by_producer);
  used.merge(used_by_producer);
  std::erase_if(kernel.buffers, [&](const Buffer& buffer) { return !used.contains(buffer.name); });
}

}  // namespace tlt
