#include <algorithm>

#include "analysis/effects.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

/// Whether an index has one value in all of a loop, and can be computed where the loop did not.
bool is_fixed(const Expr& index, const Names& varying) {
  if (index->op == Op::Variable) return !varying.contains(index->name);
  const bool is_harmless = index->op == Op::Integer || index->op == Op::Add ||
                           index->op == Op::Subtract || index->op == Op::Multiply;
  return is_harmless && std::ranges::all_of(index->operands, [&](const Expr& operand) {
           return is_fixed(operand, varying);
         });
}

}  // namespace

void hoist_loads(Kernel& kernel, Context& /*context*/) {
  const Names written = changing_buffers(kernel);
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) {
    Block result;
    const Names varying = declared_names({stmt});
    rewrite_exprs(stmt.as<Parallel>()->body, [&](const Expr& expr) {
      const bool moves = expr->op == Op::Load && !written.contains(expr->name) &&
                         kernel.buffer(expr->name).space == Space::Global &&
                         std::ranges::all_of(expr->operands, [&](const Expr& index) {
                           return is_fixed(index, varying);
                         });
      if (!moves) return expr;
      const Let let{kernel.fresh_name(expr->name + "_value"), expr};
      result.push_back({let});
      return let.variable();
    });
    result.push_back(std::move(stmt));
    return result;
  });
}

}  // namespace tlt
