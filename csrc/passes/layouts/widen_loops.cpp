#include "passes/layouts/widen_loops.h"

#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "ir/linear.h"
#include "passes/layouts/tile_loops.h"

namespace tlt {
namespace {

/// The elements that a loop reaches in one dimension of a fragment.
struct Reach {
  Expr start;
  const Index* index = nullptr;  ///< Counts from the start. Without one, there is one element.

  [[nodiscard]] Expr end() const { return start + (index != nullptr ? index->extent : Expr(1)); }
};

int64_t irregular_bytes(const Stmt& stmt, const Kernel& kernel) {
  int64_t bytes = 0;
  for (const auto& [name, use] : fragment_uses(*stmt.as<Parallel>(), kernel)) {
    if (!use.dimensions) bytes += kernel.buffer(name).dense_bytes();
  }
  return bytes;
}

std::optional<Exprs> sole_indices(const Stmt& stmt, const std::string& buffer) {
  std::vector<Exprs> all;
  for (const ElementAccess& access : element_accesses({stmt})) {
    if (access.buffer == buffer) all.push_back(access.indices);
  }
  if (std::ranges::count(all, all.at(0)) != std::ssize(all)) return std::nullopt;
  return all[0];
}

/// The box in a fragment that has one element for each of a loop's iterations, if there is one.
std::optional<std::vector<Reach>> box_in(const Buffer& fragment, const Stmt& stmt,
                                         const Kernel& kernel) {
  const std::optional<Exprs> indices = sole_indices(stmt, fragment.name);
  if (!indices) return std::nullopt;
  Names varying = declared_names({stmt});
  for (const Buffer& buffer : kernel.buffers) varying.insert(buffer.name);

  std::vector<Reach> box;
  for (const Expr& position : *indices) box.push_back({position});
  for (const Index& index : stmt.as<Parallel>()->indices) {
    if (index.extent.is(1)) continue;
    const auto reach = std::ranges::find_if(box, [&](const Reach& each) {
      return each.index == nullptr && names_in(each.start).contains(index.name);
    });
    if (reach == box.end() || reach->start->type != DType::Int32) return std::nullopt;
    Linear start = Linear::of(reach->start);
    start.add(index.variable(), -1);
    *reach = {start.expr(), &index};
  }
  for (size_t i = 0; i < box.size(); ++i) {
    // An access may stand under a condition, and an iteration outside the fragment must still run.
    const bool fits =
        box[i].start->facts.min >= 0 && box[i].end()->facts.max <= fragment.shape()[i];
    if (!fits || mentions(box[i].start, varying)) return std::nullopt;
  }
  return box;
}

Stmt widened(const Parallel& loop, const Buffer& fragment, const std::vector<Reach>& box,
             Kernel& kernel) {
  return loop_over(kernel, fragment.shape(), Spread::Parallel, [&](const Exprs& at) {
    Expr inside = boolean(true);
    Substitution values;
    for (const Index& index : loop.indices) values[index.name] = 0;
    for (size_t i = 0; i < box.size(); ++i) {
      const auto& [start, index] = box[i];
      inside = both(inside, both(at_most(start, at[i]), less(at[i], box[i].end())));
      if (index != nullptr) values[index->name] = at[i] - start;
    }
    Block body = substitute(loop.body, values);
    rewrite_exprs(body, [&](const Expr& expr) {
      return expr->op == Op::Load && expr->name == fragment.name ? with_operands(expr, at) : expr;
    });
    update(body, [&](Stmt& stmt) {
      auto* store = stmt.as<Store>();
      if (store != nullptr && store->buffer == fragment.name) store->indices = at;
    });
    return when(inside, std::move(body));
  });
}

/// A loop whose whole body stands under `index < n`, as one that ends at n.
Stmt trimmed(Stmt stmt) {
  Parallel& loop = *stmt.as<Parallel>();
  const If* branch = loop.body.size() == 1 ? loop.body[0].as<If>() : nullptr;
  if (branch == nullptr || !branch->otherwise.empty()) return stmt;
  const Expr condition = branch->condition;
  if (condition->op != Op::Less || condition.operand(1).constant() < 1) return stmt;
  const auto index = std::ranges::find(loop.indices, condition.operand(0), &Index::variable);
  if (index == loop.indices.end()) return stmt;
  index->extent = minimum(index->extent, condition.operand(1));
  loop.body = substitute(Block(branch->then), {{index->name, index->variable()}});
  return stmt;
}

}  // namespace

Stmt widen_loop(Stmt stmt, Kernel& kernel, Context& context) {
  if (stmt.as<Parallel>() == nullptr || stmt.as<Parallel>()->layout) return stmt;
  const Stmt needed = trimmed(stmt);
  const auto* loop = needed.as<Parallel>();
  std::optional<Stmt> best;
  std::string chosen;
  for (const auto& [name, use] : fragment_uses(*loop, kernel)) {
    if (use.dimensions) continue;
    const auto box = box_in(kernel.buffer(name), needed, kernel);
    if (!box) continue;
    Stmt candidate = widened(*loop, kernel.buffer(name), *box, kernel);
    if (irregular_bytes(candidate, kernel) >= irregular_bytes(best ? *best : stmt, kernel))
      continue;
    best = std::move(candidate);
    chosen = name;
  }
  if (!best) return stmt;
  context.note(stmt.location, "this loop runs over all of `", chosen, "`, and skips the rest");
  best->location = stmt.location;
  return std::move(*best);
}

}  // namespace tlt
