#include "passes/layouts/join_loops.h"

#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"

namespace tlt {
namespace {

/// A block of lets and one parallel loop, perhaps under a branch, with all of that inside the loop.
std::optional<Parallel> as_one_loop(Block block, const Names& written) {
  if (block.empty()) return std::nullopt;
  Stmt last = std::move(block.back());
  block.pop_back();
  if (std::ranges::any_of(block, [](const Stmt& each) { return each.as<Let>() == nullptr; }) ||
      mentions(block, written) || operands_mention(last, written))
    return std::nullopt;
  std::optional<Parallel> loop;
  if (const auto* inner = last.as<Parallel>()) loop = *inner;
  if (const auto* branch = last.as<If>(); branch != nullptr && branch->otherwise.empty()) {
    loop = as_one_loop(branch->then, written);
    if (loop) loop->body = when(branch->condition, std::move(loop->body));
  }
  if (loop) loop->body = joined({block, loop->body});
  return loop;
}

/// Whether each step has a slice of the buffer to itself: in one dimension, every access has the
/// step's index plus the same fixed offset.
bool is_divided(const Buffer& buffer, const For& steps, const std::vector<ElementAccess>& accesses,
                const Names& varying) {
  if (buffer.memory > 0) return false;
  for (int i = 0; i < buffer.rank(); ++i) {
    Exprs offsets;
    for (const ElementAccess& access : accesses) {
      if (access.buffer == buffer.name) offsets.push_back(access.indices[i] - steps.variable());
    }
    if (!mentions(offsets.at(0), varying) &&
        std::ranges::count(offsets, offsets[0]) == std::ssize(offsets))
      return true;
  }
  return false;
}

int irregular_uses(const Parallel& loop, const Kernel& kernel) {
  return static_cast<int>(std::ranges::count_if(
      fragment_uses(loop, kernel), [](const auto& each) { return !each.second.dimensions; }));
}

}  // namespace

Stmt join_loops(Stmt stmt, const Kernel& kernel, Context& context) {
  const auto* steps = stmt.as<For>();
  if (steps == nullptr || steps->condition || !steps->start.is(0) || steps->end.constant() < 2 ||
      steps->end->type != DType::Int32 || contains<Print>(stmt))
    return stmt;
  const Names written = effects_of(stmt).writes;
  const std::optional<Parallel> inner = as_one_loop(steps->body, written);
  if (!inner || inner->layout) return stmt;
  Parallel whole = *inner;
  whole.indices.insert(whole.indices.begin(), {steps->name, steps->end});
  whole.body = substitute(whole.body, {{steps->name, whole.indices[0].variable()}});
  if (irregular_uses(*inner, kernel) == 0 || irregular_uses(whole, kernel) > 0) return stmt;

  Names varying = declared_names({stmt});
  varying.insert(written.begin(), written.end());
  const std::vector<ElementAccess> accesses = element_accesses(inner->body);
  const auto is_own = [&](const std::string& name) {
    const Buffer& buffer = kernel.buffer(name);
    return buffer.space != Space::Local && is_divided(buffer, *steps, accesses, varying);
  };
  if (!std::ranges::all_of(written, is_own)) return stmt;
  context.note(stmt.location,
               "this loop's steps are independent, and join the parallel loop in it");
  return {std::move(whole), stmt.location};
}

}  // namespace tlt
