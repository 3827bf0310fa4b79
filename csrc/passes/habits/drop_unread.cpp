#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"
#include "passes/savings/passes.h"

namespace tlt {

void drop_unread(Kernel& kernel, Context& context) {
  remove_unused(kernel, context);
  Names needed;
  for (const Buffer& tensor : kernel.signature->tensors) needed.insert(tensor.name);
  const auto matters = [&](const Stmt& stmt) {
    Names defined = own_effects(stmt).writes;
    if (const auto* let = stmt.as<Let>()) defined.insert(let->name);
    bool calls = false;
    walk_exprs(stmt, [&](const Expr& expr) { calls |= expr->op == Op::Call; });
    return defined.empty() || intersect(defined, needed) || !blocks_of(stmt).empty() || calls;
  };
  for (size_t before = 0; before != needed.size();) {
    before = needed.size();
    walk(kernel.body, [&](const Stmt& stmt) {
      if (!matters(stmt)) return;
      needed.merge(own_effects(stmt).reads);
      for (const Expr* expr : exprs_of(stmt)) needed.merge(names_in(*expr));
    });
  }
  rewrite(kernel.body, [&](Stmt stmt) { return matters(stmt) ? Block{std::move(stmt)} : Block{}; });
  remove_unused(kernel, context);
}

}  // namespace tlt
