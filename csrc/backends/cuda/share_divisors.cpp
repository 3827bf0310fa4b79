#include <algorithm>

#include "analysis/dataflow.h"
#include "backends/cuda/passes.h"

namespace tlt {

void share_divisors(Kernel& kernel, Context& context) {
  constexpr int64_t kFewestQuotients = 32;  // In a row, which four lanes may share.
  update(kernel.body, [&](Stmt& stmt) {
    auto* loop = stmt.as<Parallel>();
    if (loop == nullptr || loop->indices.size() < 2 || loop->shape().back() < kFewestQuotients)
      return;
    Names varying = variables_following(loop->body, loop->indices.back().name);
    varying.merge(effects_of(loop->body).writes);
    const auto is_shared = [&](const std::string& name) {
      const Buffer* buffer = kernel.find_buffer(name);
      return !varying.contains(name) && (buffer == nullptr || buffer->space == Space::Fragment);
    };
    rewrite_exprs(loop->body, [&](const Expr& expr) {
      if (expr->op != Op::Divide || !mentions(expr.operand(0), varying) ||
          !std::ranges::all_of(names_in(expr.operand(1)), is_shared))
        return expr;
      context.note(stmt.location, "quotients share their divisor's reciprocal");
      return call("divide_f32", expr->operands, {}, DType::Float32);
    });
  });
}

}  // namespace tlt
