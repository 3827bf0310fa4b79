#include <utility>

#include "analysis/bounds.h"
#include "analysis/effects.h"
#include "ir/printer.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

/// A condition without which a store changes nothing.
Expr changes_when(const Store& store) {
  const Expr& value = store.value;
  if (value->op == Op::Select && !store.atomic) {
    const Expr before = load(store.buffer, value->type, store.indices);
    if (value.operand(1) == before) return negation(value.operand(0));
    if (value.operand(2) == before) return value.operand(0);
  }
  return boolean(true);
}

/// The same for a loop's body, with its lets seen through.
Expr changes_when(const Block& body) {
  Substitution lets;
  Expr condition = boolean(false);
  for (const Stmt& stmt : body) {
    Expr needed = boolean(true);
    if (const auto* let = stmt.as<Let>()) {
      constexpr size_t kMostLets = 8;  // Seeing through more could take exponential time.
      if (lets.size() == kMostLets) return boolean(true);
      lets[let->name] = substitute(let->value, lets);
      continue;
    }
    if (const auto* store = stmt.as<Store>()) needed = changes_when(*store);
    if (const auto* branch = stmt.as<If>(); branch != nullptr && branch->otherwise.empty()) {
      needed = branch->condition;
    }
    condition = either(condition, substitute(needed, lets));
  }
  return condition;
}

}  // namespace

void guard_masks(Kernel& kernel, Context& context) {
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) -> Block {
    const auto* loop = stmt.as<Parallel>();
    const Expr needed = holds_somewhere(changes_when(loop->body), loop->indices);
    if (needed.is(1) || !is_stable(needed, kernel)) return {std::move(stmt)};
    context.note(stmt.location, "the mask runs only when ", needed);
    return when(needed, {std::move(stmt)});
  });
}

}  // namespace tlt
