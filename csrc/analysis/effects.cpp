#include "analysis/effects.h"

#include <algorithm>

namespace tlt {

bool Effects::conflicts_with(const Effects& other) const {
  return intersect(writes, other.writes) || intersect(writes, other.reads) ||
         intersect(reads, other.writes);
}

void Effects::include(Effects other) {
  reads.merge(other.reads);
  writes.merge(other.writes);
}

Effects own_effects(const Stmt& stmt) {
  Effects effects;
  const auto modify = [&](const std::string& buffer) {
    if (!buffer.empty()) effects.include({{buffer}, {buffer}});
  };
  for (const Expr* root : exprs_of(stmt)) {
    walk(*root, [&](const Expr& expr) {
      if (expr->op == Op::Load) effects.reads.insert(expr->name);
      if (expr->op == Op::Address) modify(expr->name);
    });
  }
  std::visit(Cases{[&](const Store& store) {
                     effects.writes.insert(store.buffer);
                     if (!store.previous.empty()) {
                       modify(store.buffer);
                       modify(store.previous);
                     }
                   },
                   [&](const Fill& fill) { effects.writes.insert(fill.target.buffer); },
                   [&](const Copy& copy) {
                     effects.include({{copy.source.buffer}, {copy.target.buffer}});
                     if (copy.ticket) modify(copy.ticket->counter.buffer);
                   },
                   [&](const Gemm& gemm) {
                     effects.include({{gemm.a.buffer, gemm.b.buffer}, {gemm.c.buffer}});
                     if (!gemm.clear) modify(gemm.c.buffer);
                   },
                   [&](const Reduce& reduce) {
                     const bool across = reduce.scope == Reduce::Scope::Across;
                     if (!across) effects.reads.insert(reduce.source.buffer);
                     effects.writes.insert(reduce.result.buffer);
                     if (reduce.accumulate || across) modify(reduce.result.buffer);
                     modify(reduce.scratch);
                   },
                   [&](const Handoff& handoff) { effects.writes.insert(handoff.buffer); },
                   [](const auto&) {}},
             stmt.node);
  return effects;
}

Effects effects_of(const Stmt& stmt) {
  Effects effects;
  walk(stmt, [&](const Stmt& inner) { effects.include(own_effects(inner)); });
  return effects;
}

Effects effects_of(const Block& block) {
  Effects effects;
  for (const Stmt& stmt : block) effects.include(effects_of(stmt));
  return effects;
}

Effects with_aliases(Effects effects, const Kernel& kernel) {
  for (const Buffer& tensor : kernel.signature->tensors) {
    if (tensor.memory == 0 || !effects.writes.contains(tensor.name)) continue;
    for (const Buffer& other : kernel.signature->tensors) {
      if (may_overlap(tensor, other)) effects.writes.insert(other.name);
    }
  }
  return effects;
}

Names changing_buffers(const Kernel& kernel) {
  return with_aliases(effects_of(kernel.body), kernel).writes;
}

bool is_stable(const Expr& value, const Kernel& kernel) {
  const Names loaded = own_effects({Evaluate{value}}).reads;
  if (loaded.empty()) return true;
  const auto is_tensor = [&](const std::string& name) {
    return kernel.buffer(name).space == Space::Global;
  };
  return std::ranges::all_of(loaded, is_tensor) && !intersect(loaded, changing_buffers(kernel));
}

}  // namespace tlt
