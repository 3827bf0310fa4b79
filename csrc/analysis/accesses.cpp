#include "analysis/accesses.h"

#include <algorithm>

#include "ir/visit.h"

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

std::map<std::string, FragmentUse> fragment_uses(const Parallel& loop, const Kernel& kernel) {
  std::map<std::string, FragmentUse> uses;
  const auto record = [&](const std::string& name, const Exprs& indices, bool written) {
    const Buffer& buffer = kernel.buffer(name);
    if (buffer.space != Space::Fragment) return;
    const auto dimensions = dimensions_of(loop, buffer, indices);
    FragmentUse& use = uses.try_emplace(name, FragmentUse{dimensions}).first->second;
    use.written = use.written || written;
    if (use.dimensions != dimensions) use.dimensions.reset();
  };
  walk(loop.body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) record(store->buffer, store->indices, true);
    for (const Expr* root : exprs_of(stmt)) {
      walk(*root, [&](const Expr& expr) {
        if (expr->op == Op::Load) record(expr->name, expr->operands, false);
      });
    }
  });

  int64_t iterations = 1;
  for (const int64_t extent : loop.shape()) iterations *= extent;
  for (auto& [name, use] : uses) {
    use.spans_loop = use.dimensions && kernel.buffer(name).elements() == iterations;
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
