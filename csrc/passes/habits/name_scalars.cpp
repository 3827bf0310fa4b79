#include <utility>

#include "analysis/effects.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"

namespace tlt {
namespace {

/// The buffers of one element that hold the same in every thread, and that no tile operation but a
/// fill touches.
Names variables_of(const Kernel& kernel) {
  Names variables;
  for (const Buffer& buffer : kernel.buffers) {
    if (buffer.space >= Space::Fragment && buffer.elements() == 1) variables.insert(buffer.name);
  }
  walk(kernel.body, [&](const Stmt& stmt) {
    if (stmt.as<Parallel>() != nullptr) {
      for (const std::string& name : effects_of(stmt).writes) variables.erase(name);
    }
    if (stmt.as<Fill>() != nullptr) return;
    for (const Region* region : regions_of(stmt)) variables.erase(region->buffer);
  });
  return variables;
}

/// `values` has those that are known as the block starts.
void name_in(Block& block, Substitution values, const Names& variables, Kernel& kernel) {
  const auto known = [&](const Expr& expr) {
    return expr->op == Op::Load && values.contains(expr->name) ? values.at(expr->name) : expr;
  };
  Block result;
  for (Stmt& stmt : block) {
    if (const auto* fill = stmt.as<Fill>(); fill && variables.contains(fill->target.buffer))
      stmt.node = Store{fill->target.buffer, Exprs(fill->target.ranges.size(), 0), fill->value};
    const Names written = effects_of(stmt).writes;
    const auto forget = [&] {
      std::erase_if(values, [&](const auto& each) { return written.contains(each.first); });
    };
    if (stmt.as<For>() != nullptr) forget();
    for (Expr* expr : exprs_of(stmt)) *expr = rewrite(*expr, known);
    for (Block* inner : blocks_of(stmt)) name_in(*inner, values, variables, kernel);
    forget();
    if (auto* store = stmt.as<Store>(); store != nullptr && variables.contains(store->buffer)) {
      store->value = cast(store->value, kernel.buffer(store->buffer).dtype());
      if (store->value->op > Op::Variable) {
        const Let let{kernel.fresh_name(store->buffer + "_value"), store->value};
        result.push_back({let, stmt.location});
        store->value = let.variable();
      }
      values[store->buffer] = store->value;
    }
    result.push_back(std::move(stmt));
  }
  block = std::move(result);
}

}  // namespace

void name_scalars(Kernel& kernel, Context& /*context*/) {
  const Names variables = variables_of(kernel);
  if (variables.empty()) return;
  for (const std::string& name : variables) {
    kernel.own_buffer(name).space = Space::Local;
    kernel.own_buffer(name).layout.reset();
  }
  name_in(kernel.body, {}, variables, kernel);
}

}  // namespace tlt
