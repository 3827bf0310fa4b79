#include <algorithm>
#include <cmath>

#include "analysis/dataflow.h"
#include "ir/linear.h"
#include "passes/meaning/passes.h"

namespace tlt {
namespace {

/// How the positions of stores change from step to step of one loop.
class Steps {
 public:
  Steps(const For& loop, const Kernel& kernel)
      : step_(loop.variable()), changing_(with_aliases(effects_of(loop.body), kernel).writes) {
    changing_.insert(loop.name);
    inner_ = declared_names(loop.body);
    walk(loop.body, [&](const Stmt& stmt) {
      const auto* let = stmt.as<Let>();
      const auto* inner = stmt.as<For>();
      if (let != nullptr) lets_[let->name] = let->value;
      if (let != nullptr && changes(let->value)) changing_.insert(let->name);
      if (let != nullptr && !varies(let->value)) inner_.erase(let->name);
      if (inner != nullptr && changes(inner->start)) changing_.insert(inner->name);
    });
  }

  /// Whether each step stores to the same elements from the same threads, or all to other ones.
  /// `has_owners` says that only one of a step's iterations can store to a given element.
  [[nodiscard]] bool keep_apart(const std::vector<Range>& ranges, bool has_owners) const {
    const auto moves = [&](const Range& range) { return changes(range.start); };
    return (has_owners && std::ranges::none_of(ranges, moves)) ||
           std::ranges::any_of(ranges, [&](const Range& range) { return moves_on(range); });
  }

 private:
  [[nodiscard]] bool changes(const Expr& value) const { return mentions(value, changing_); }
  /// Whether a value changes from step to step, or within one.
  [[nodiscard]] bool varies(const Expr& value) const {
    return changes(value) || mentions(value, inner_);
  }

  /// Adds `value * scale` to a linear form, inlining the loop's lets `depth` levels deep.
  void add(Linear& sum, const Expr& value, int64_t scale, int depth) const {
    const Linear parts = Linear::of(value);
    for (const auto& [atom, coefficient] : parts.terms) {
      const auto let = atom->op == Op::Variable ? lets_.find(atom->name) : lets_.end();
      if (let != lets_.end() && depth > 0) {
        add(sum, let->second, scale * coefficient, depth - 1);
      } else {
        sum.add(atom, scale * coefficient);
      }
    }
  }

  /// Whether a range's stride from step to step is at least what one step can touch.
  [[nodiscard]] bool moves_on(const Range& range) const {
    constexpr int kDepth = 4;
    Linear sum{range.start->type};
    add(sum, range.start, 1, kDepth);
    double stride = 0;
    double reach = range.extent ? static_cast<double>(range.extent->integer) : 1;
    for (const auto& [atom, coefficient] : sum.terms) {
      const double size = std::abs(static_cast<double>(coefficient));
      if (atom == step_) {
        stride = size;
      } else if (varies(atom)) {
        reach +=
            size * (static_cast<double>(atom->facts.max) - static_cast<double>(atom->facts.min));
      }
    }
    return stride >= reach;
  }

  Expr step_;
  Names changing_;  ///< From step to step.
  Names inner_;     ///< The indices of inner loops, and the lets that vary.
  Substitution lets_;
};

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
