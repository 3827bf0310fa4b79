#include <algorithm>
#include <cmath>
#include <utility>

#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "passes/forms/passes.h"
#include "passes/forms/pieces.h"

namespace tlt {
namespace {

/// Drops the operations that a mask's neutral side leaves behind, such as `x + 0`.
Expr without_neutrals(const Expr& expr) {
  if (expr->operands.size() != 2 || expr->type != DType::Float32 || expr->op < Op::Add) return expr;
  for (size_t side = expr->op == Op::Subtract ? 1 : 0; side < 2; ++side) {
    const Expr& number = expr.operand(side);
    if (number->op != Op::Real) continue;
    const bool adds = expr->op == Op::Add || expr->op == Op::Subtract;
    if (adds ? number->real == 0 : expr->op == Op::Min && number->real == INFINITY)
      return expr.operand(1 - side);
  }
  return expr;
}

Expr replaced(const Expr& expr, const Expr& part, const Expr& by) {
  if (expr == part) return by;
  if (expr->operands.empty()) return expr;
  Exprs operands = expr->operands;
  for (Expr& operand : operands) operand = replaced(operand, part, by);
  return without_neutrals(with_operands(expr, operands));
}

/// The outermost conditions that any thread can compute.
void find_conditions(const Expr& expr, const Kernel& kernel, Exprs& found) {
  if (expr->type == DType::Bool && is_stable(expr, kernel)) return found.push_back(expr);
  for (const Expr& operand : expr->operands) find_conditions(operand, kernel, found);
}

/// How much a value takes from the data, and how little from numbers. The side of a mask that
/// shows an element has more of the first, and the side that hides it more of the second.
int substance(const Expr& value) {
  int total = 0;
  walk(value, [&](const Expr& e) {
    total += e->op == Op::Load ? 100 : e->op == Op::Real ? -1 : 0;
  });
  return total;
}

/// Sets the fragment as if nothing were hidden, and then corrects what is.
std::optional<Block> split(const Assignment& whole, const Kernel& kernel) {
  if (!is_float(whole.element->type) || whole.is_guarded) return std::nullopt;
  // Where the sizes show that a mask hides nothing, only its neutral side is left.
  if (whole.value != whole.element && rewrite(whole.value, without_neutrals) == whole.element)
    return Block{};
  Exprs conditions;
  find_conditions(whole.value, kernel, conditions);
  for (const Expr& condition : conditions) {
    Assignment shown = whole;
    Assignment hidden = whole;
    shown.value = replaced(whole.value, condition, boolean(true));
    hidden.value = replaced(whole.value, condition, boolean(false));
    const int lead = substance(shown.value) - substance(hidden.value);
    if (lead < 0) std::swap(shown, hidden);
    const Expr hides = lead < 0 ? condition : negation(condition);
    const Expr somewhere = holds_somewhere(hides, whole.indices);
    if (lead == 0 || somewhere.is(1) || somewhere == hides || substance(shown.value) <= 0) continue;

    // The correction can build on the new value, but the old one is gone.
    const Expr mark = variable("the new value", whole.element->type);
    hidden.value = replaced(hidden.value, shown.value, mark);
    if (mentions(hidden.value, {whole.element->name})) continue;
    hidden.value = replaced(hidden.value, mark, whole.element);
    Block block;
    if (shown.value != whole.element) block = split(shown, kernel).value_or(Block{shown.loop()});
    block.push_back(hidden.loop(hides));
    return block;
  }
  return std::nullopt;
}

/// A fragment that only holds a mask is written out where it is used.
void write_out_masks(Block& block, const Kernel& kernel) {
  for (auto stmt = block.begin(); stmt != block.end();) {
    for (Block* inner : blocks_of(*stmt)) write_out_masks(*inner, kernel);
    const std::optional<Assignment> mask = assignment_of(*stmt, kernel);
    const auto reader = std::find_if(stmt + 1, block.end(), [&](const Stmt& later) {
      return mask && names_in(later).contains(mask->element->name);
    });
    if (reader == block.end() || !chooses_numbers(mask->value, kernel) ||
        !assignment_of(*reader, kernel) ||
        count_uses({*stmt, *reader}, mask->element->name) !=
            count_uses(kernel.body, mask->element->name) ||
        effects_of(*reader).writes.contains(mask->element->name)) {
      ++stmt;
      continue;
    }
    rewrite_exprs(reader->as<Parallel>()->body, [&](const Expr& expr) {
      if (expr->op != Op::Load || expr->name != mask->element->name) return expr;
      Substitution indices;
      for (size_t i = 0; i < expr->operands.size(); ++i)
        indices[mask->element.operand(i)->name] = expr.operand(i);
      return substitute(mask->value, indices);
    });
    stmt = block.erase(stmt);
  }
}

}  // namespace

void split_masks(Kernel& kernel, Context& /*context*/) {
  write_out_masks(kernel.body, kernel);
  change_assignments(kernel.body, kernel,
                     [&](const Assignment& each) { return split(each, kernel); });
}

}  // namespace tlt
