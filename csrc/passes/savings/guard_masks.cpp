#include <utility>

#include "analysis/bounds.h"
#include "analysis/effects.h"
#include "ir/parts.h"
#include "ir/printer.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

// Seeing through more lets, or longer ones, could take exponential time.
constexpr size_t kMostLets = 8;
constexpr int kMostNodes = 512;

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
      lets[let->name] = substitute(let->value, lets);
      if (lets.size() > kMostLets || is_longer(lets[let->name], kMostNodes)) return boolean(true);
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

/// Whether a loop over a whole tile gives some of its elements a hugely negative number.
bool hides(const Stmt& stmt) {
  bool chooses = contains<If>(stmt);
  bool lowers = false;
  walk_exprs(stmt, [&](const Expr& expr) {
    chooses |= expr->op == Op::Select;
    lowers |= expr->op == Op::Real && expr->real <= -1e4;
  });
  return chooses && lowers && stmt.as<Parallel>()->indices.size() > 1;
}

}  // namespace

void guard_masks(Kernel& kernel, Context& context) {
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) -> Block {
    const auto* loop = stmt.as<Parallel>();
    const Expr changes = changes_when(loop->body);
    const Expr needed = holds_somewhere(changes, loop->indices);
    if (needed.is(1) || !is_stable(needed, kernel)) {
      if (hides(stmt)) {
        context.note(stmt.location,
                     "declined to skip this mask in the steps that it leaves alone: ",
                     !is_stable(changes, kernel) ? "it depends on computed data"
                     : changes.is(1) ? "its loop does other work that cannot be split off"
                                     : "comparisons of its indices rule out no step");
      }
      return {std::move(stmt)};
    }
    context.note(stmt.location, "the mask runs only when ", needed);
    return when(needed, {std::move(stmt)});
  });
}

}  // namespace tlt
