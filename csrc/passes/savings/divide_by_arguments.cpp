#include <algorithm>

#include "passes/savings/passes.h"

namespace tlt {
namespace {

/// Whether the launcher can compute it.
bool is_argument(const Expr& value, const Signature& signature) {
  if (value->op == Op::Variable)
    return std::ranges::count(signature.symbols, value->name, &Symbol::name) > 0;
  const bool is_simple = value->op == Op::Min || value->op == Op::Max || value->op == Op::Add ||
                         value->op == Op::Subtract;
  return value.constant() || (is_simple && is_argument(value.operand(0), signature) &&
                              is_argument(value.operand(1), signature));
}

}  // namespace

void divide_by_arguments(Kernel& kernel, Context& /*context*/) {
  update(kernel.body, [&](Stmt& stmt) {
    auto* loop = stmt.as<Parallel>();
    if (loop == nullptr) return;
    rewrite_exprs(loop->body, [&](const Expr& node) {
      if ((node->op != Op::FloorDivide && node->op != Op::Modulo) || node->type != DType::Int32)
        return node;
      const Expr& divisor = node.operand(1);
      if (divisor.constant() || divisor->facts.min < 1 || !is_argument(divisor, *kernel.signature))
        return node;
      const Expr reciprocal = call("on_host", {Expr(UINT32_MAX) / divisor}, {}, DType::UInt32);
      const Expr& count = node.operand(0);
      const Expr sign = count->facts.min >= 0 ? 0 : apply(Op::ShiftRight, {count, 31});
      return call(node->op == Op::Modulo ? "signed_remainder" : "signed_quotient",
                  {count, sign, divisor, reciprocal}, {}, DType::Int32, node->facts);
    });
  });
}

}  // namespace tlt
