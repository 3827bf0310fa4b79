#include <algorithm>

#include "analysis/dataflow.h"
#include "analysis/steps.h"
#include "ir/linear.h"
#include "passes/meaning/passes.h"

namespace tlt {
namespace {

/// Whether a position inside a parallel loop is plain arithmetic on all of that loop's indices.
bool follows_every_index(const Stmt& stmt, const Exprs& position) {
  const Parallel& loop = *stmt.as<Parallel>();
  Names used;
  for (const Expr& index : position) {
    for (const Linear::Term& term : Linear::of(index).terms) {
      if (term.atom->op == Op::Variable) used.insert(term.atom->name);
    }
  }
  return std::ranges::all_of(loop.indices, [&](const Index& index) {
    return index.extent.is(1) || intersect(variables_following(loop.body, index.name), used);
  });
}

/// Whether several threads share a statement's stores, and two steps may store to one element.
bool meets_itself(const Stmt& stmt, const std::vector<Steps>& loops, const Kernel& kernel) {
  const auto collides = [&](const std::string& name, const std::vector<Range>& ranges,
                            bool has_owners = true) {
    const Buffer& buffer = kernel.buffer(name);
    return buffer.space == Space::Global &&
           !std::ranges::all_of(
               loops, [&](const Steps& loop) { return loop.keep_apart(ranges, has_owners); }) &&
           !is_revisited(buffer, kernel);  // Then it gets its barriers anyway.
  };
  if (const auto* copy = stmt.as<Copy>())
    return !copy->atomic && collides(copy->target.buffer, copy->target.ranges);
  if (const auto* fill = stmt.as<Fill>()) return collides(fill->target.buffer, fill->target.ranges);
  if (const auto* reduce = stmt.as<Reduce>())
    return collides(reduce->result.buffer, reduce->result.ranges);
  if (stmt.as<Parallel>() == nullptr) return false;
  return std::ranges::any_of(find_all<Store>(stmt), [&](const Store* store) {
    std::vector<Range> ranges;
    for (const Expr& index : store->indices) ranges.push_back({index});
    return !store->atomic &&
           collides(store->buffer, ranges, follows_every_index(stmt, store->indices));
  });
}

void order_in(Block& block, std::vector<Steps>& loops, const Kernel& kernel, Context& context) {
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    if (!loops.empty() && meets_itself(*stmt, loops, kernel)) {
      context.note(stmt->location, "a barrier orders these stores: two steps' may overlap");
      stmt = block.insert(stmt, {Barrier{}, stmt->location}) + 1;
    }
    if (stmt->as<Parallel>() != nullptr) continue;
    const auto* loop = stmt->as<For>();
    if (loop != nullptr) loops.emplace_back(*loop, kernel);
    for (Block* inner : blocks_of(*stmt)) order_in(*inner, loops, kernel, context);
    if (loop != nullptr) loops.pop_back();
  }
}

}  // namespace

void order_steps(Kernel& kernel, Context& context) {
  if (context.target.platform == Platform::Cpu) return;
  std::vector<Steps> loops;
  Block body = kernel.body;  // A copy, since `is_revisited` reads the kernel's body.
  order_in(body, loops, kernel, context);
  kernel.body = std::move(body);
}

}  // namespace tlt
