#include "analysis/accesses.h"

#include <algorithm>

#include "ir/visit.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

std::optional<std::vector<int>> dimensions_of(const Parallel& loop, const Buffer& fragment,
                                              const Exprs& indices) {
  std::vector<int> dimensions;
  for (int i = 0; i < fragment.rank(); ++i) {
    const auto index = std::ranges::find(loop.indices, indices[i], &Index::variable);
    const int position = static_cast<int>(index - loop.indices.begin());
    if (fragment.sizes[i].is(1)) {
      dimensions.push_back(-1);
    } else if (index != loop.indices.end() && index->extent == fragment.sizes[i] &&
               std::ranges::count(dimensions, position) == 0) {
      dimensions.push_back(position);
    } else {
      return std::nullopt;
    }
  }
  return dimensions;
}

}  // namespace

std::vector<ElementAccess> element_accesses(const Block& block) {
  std::vector<ElementAccess> accesses;
  for (const Store* store : find_all<Store>(block))
    accesses.push_back({store->buffer, store->indices, true});
  for (const Stmt& stmt : block) {
    walk_exprs(stmt, [&](const Expr& expr) {
      if (expr->op == Op::Load) accesses.push_back({expr->name, expr->operands});
    });
  }
  return accesses;
}

std::map<std::string, FragmentUse> fragment_uses(const Parallel& loop, const Kernel& kernel) {
  std::map<std::string, FragmentUse> uses;
  for (const auto& [name, indices, written] : element_accesses(loop.body)) {
    const Buffer& buffer = kernel.buffer(name);
    if (buffer.space != Space::Fragment) continue;
    const auto dimensions = dimensions_of(loop, buffer, indices);
    FragmentUse& use = uses.try_emplace(name, FragmentUse{dimensions}).first->second;
    use.written = use.written || written;
    if (use.dimensions != dimensions) use.dimensions.reset();
  }
  for (auto& [name, use] : uses) {
    use.spans_loop = use.dimensions && kernel.buffer(name).elements() == product(loop.shape());
    // Several iterations would write one element, and its replicas could come to differ.
    if (use.written && !use.spans_loop) use.dimensions.reset();
  }
  return uses;
}

const Store* sole_store(const Stmt& stmt) {
  const auto* loop = stmt.as<Parallel>();
  return loop != nullptr && loop->body.size() == 1 ? loop->body[0].as<Store>() : nullptr;
}

}  // namespace tlt
