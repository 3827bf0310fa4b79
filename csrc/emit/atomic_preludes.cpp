#include "emit/atomic_preludes.h"

#include "ir/visit.h"
#include "support/embedded.h"
#include "support/text.h"

namespace tlt {

std::string atomic_preludes(const Kernel& kernel) {
  bool adds_long_integers = false;
  bool merges = false;
  for (const Stmt& stmt : kernel.body) {
    walk_exprs(stmt, [&](const Expr& expr) {
      if (expr->op != Op::Call) return;
      const bool adds = expr->name == "atomic_add_global" || expr->name == "atomic_add_shared";
      adds_long_integers |= adds && expr.operand(1)->type == DType::Int64;
      merges |= expr->name.starts_with("atomic_merge");
    });
  }
  return cat(adds_long_integers ? embedded_prelude("emit/prelude/long_atomics.h") : "",
             merges ? embedded_prelude("emit/prelude/merges.h") : "");
}

}  // namespace tlt
