#include "analysis/unpacking.h"

#include "ir/visit.h"

namespace tlt {

Expr unpacked_value(const Parallel& loop, const Kernel& kernel, const Target& target) {
  const Store* store = loop.body.empty() ? nullptr : loop.body.back().as<Store>();
  if (!target.pair_arithmetic || store == nullptr || !is_half(store->value->type) ||
      kernel.buffer(store->buffer).space != Space::Fragment ||
      loop.layout->size(Axis::Register) % 2 != 0)
    return {};
  Substitution lets;
  for (const Stmt& stmt : loop.body) {
    if (const auto* let = stmt.as<Let>()) lets[let->name] = substitute(let->value, lets);
  }
  const Expr value = substitute(store->value, lets);
  bool unpacks = false;
  walk(value, [&](const Expr& part) {
    unpacks |= part->op == Op::Reinterpret && part->type == value->type &&
               is_integer(part.operand(0)->type);
  });
  return unpacks && loop.body.size() == lets.size() + 1 ? value : Expr();
}

}  // namespace tlt
