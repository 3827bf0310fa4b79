#include "passes/meaning/share_scalars.h"

#include <algorithm>
#include <utility>

#include "analysis/effects.h"

namespace tlt {
namespace {

/// A smaller fragment is better shared whole, which costs no barrier for each element read.
constexpr int64_t kLargeBytes = 4096;

bool reads_fixed_element(const Expr& expr, const Kernel& kernel) {
  if (expr->op != Op::Load) return false;
  const Buffer& buffer = kernel.buffer(expr->name);
  return buffer.space == Space::Fragment && buffer.dense_bytes() >= kLargeBytes &&
         std::ranges::all_of(expr->operands,
                             [](const Expr& index) { return index->op == Op::Integer; });
}

}  // namespace

void share_fixed_elements(Block& block, Kernel& kernel) {
  Block result;
  for (Stmt& stmt : block) {
    const auto shared = [&](const Expr& expr) {
      if (!reads_fixed_element(expr, kernel)) return expr;
      Buffer& cell = kernel.add_buffer(expr->name + "_element", Space::Shared, expr->type, {1});
      cell.transient = true;
      result.push_back({Parallel{{{kernel.fresh_name("e"), 1}}, {{Store{cell.name, {0}, expr}}}},
                        stmt.location});
      return load(cell.name, expr->type, {0});
    };
    if (stmt.as<Parallel>() == nullptr) {
      for (Expr* expr : exprs_of(stmt)) *expr = rewrite(*expr, shared);
      for (Block* inner : blocks_of(stmt)) share_fixed_elements(*inner, kernel);
    }
    result.push_back(std::move(stmt));
  }
  block = std::move(result);
}

bool share_scalar_fragments(const Block& block, Kernel& kernel, Context& context) {
  bool moved = false;
  for (const Stmt& stmt : block) {
    if (stmt.as<Parallel>() != nullptr) continue;
    Names used;
    for (const Expr* expr : exprs_of(stmt)) used.merge(own_effects({Evaluate{*expr}}).reads);
    if (const auto* store = stmt.as<Store>()) used.insert(store->buffer);
    for (const std::string& name : used) {
      if (kernel.buffer(name).space != Space::Fragment) continue;
      context.note(stmt.location, "`", name, "` is in shared memory: all threads use one element");
      kernel.own_buffer(name).space = Space::Shared;
      kernel.own_buffer(name).layout.reset();
      moved = true;
    }
    for (const Block* inner : blocks_of(stmt))
      moved |= share_scalar_fragments(*inner, kernel, context);
  }
  return moved;
}

void spill(Stmt& stmt, const std::string& fragment, Kernel& kernel, Block& before, Block& after) {
  const Buffer& held = kernel.buffer(fragment);
  const Buffer& shared = kernel.add_buffer_like(held.whole(), "_spill", Space::Shared);
  before.push_back({Copy{held.whole(), shared.whole()}});
  if (effects_of(stmt).writes.contains(fragment))
    after.push_back({Copy{shared.whole(), held.whole()}});
  rename_buffer(stmt, fragment, shared.name);
}

}  // namespace tlt
