#include "analysis/ahead.h"

#include "analysis/effects.h"

namespace tlt {

bool may_run_ahead(const Expr& value, const Kernel& kernel) {
  bool may_fault = false;
  walk(value, [&](const Expr& part) {
    may_fault |=
        (part->op == Op::FloorDivide || part->op == Op::Modulo) && part.operand(1)->facts.min <= 0;
  });
  return !may_fault && is_stable(value, kernel);
}

}  // namespace tlt
