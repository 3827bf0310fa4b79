#include "backends/hip/order/flatten.h"

#include <algorithm>
#include <utility>

#include "backends/hip/order/touches.h"

namespace tlt {
namespace {

bool only_sets_registers(const Block& block, const Kernel& kernel) {
  return std::ranges::all_of(unrolled(block), [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    if (store == nullptr)
      return stmt.as<Let>() != nullptr && is_harmless(stmt.as<Let>()->value, kernel);
    return is_harmless(load(store->buffer, store->value->type, store->indices), kernel) &&
           is_harmless(store->value, kernel);
  });
}

}  // namespace

void flatten_branches(Block& block, Kernel& kernel) {
  rewrite(block, [&](Stmt stmt) -> Block {
    auto* branch = stmt.as<If>();
    if (branch == nullptr || !branch->otherwise.empty() ||
        !only_sets_registers(branch->then, kernel))
      return {std::move(stmt)};
    const Let test{kernel.fresh_name("is_chosen"), branch->condition};
    rewrite(branch->then, [&](Stmt inner) -> Block {
      auto* store = inner.as<Store>();
      if (store == nullptr) return {std::move(inner)};
      const Let value{kernel.fresh_name("chosen"), store->value};
      const Expr old = load(store->buffer, store->value->type, store->indices);
      store->value = select(test.variable(), value.variable(), old);
      return {{value}, std::move(inner)};
    });
    return joined({{{test}}, branch->then});
  });
}

}  // namespace tlt
