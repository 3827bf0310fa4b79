#include "passes/meaning/library_math.h"

#include <array>
#include <utility>

#include "ir/visit.h"

namespace tlt {
namespace {

constexpr std::array kFunctions{std::pair{Op::Exp, "expf"}, std::pair{Op::Log, "logf"}};

}  // namespace

bool take_library_math(Kernel& kernel) {
  bool found = false;
  rewrite_exprs(kernel.body, [&](const Expr& expr) {
    for (const auto& [op, name] : kFunctions) {
      if (expr->op != Op::Call || expr->name != name || expr->operands.size() != 1) continue;
      found = true;
      return apply(op, expr->operands);
    }
    return expr;
  });
  return found;
}

void call_library_math(Kernel& kernel, Context& /*context*/) {
  rewrite_exprs(kernel.body, [](const Expr& expr) {
    for (const auto& [op, name] : kFunctions) {
      if (expr->op == op) return call(name, expr->operands, {}, DType::Float32);
    }
    return expr;
  });
}

}  // namespace tlt
