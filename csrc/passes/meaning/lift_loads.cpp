#include "passes/meaning/lift_loads.h"

#include <algorithm>
#include <span>
#include <utility>

#include "analysis/ahead.h"
#include "analysis/divergence.h"
#include "analysis/effects.h"
#include "passes/forms/find_gathers.h"
#include "passes/habits/passes.h"
#include "passes/meaning/own_values.h"
#include "passes/meaning/thread_boxes.h"
#include "passes/savings/guarded_rows.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// A store to a shared tile, in terms of the thread, the loops around it and stable values.
struct Piece {
  Store store;
  Expr condition;
  std::vector<For> loops;  ///< Without their bodies.
  Location location;
};

/// Follows one thread through a run of statements, and writes out what it keeps on the way.
class Tracer {
 public:
  explicit Tracer(const Kernel& kernel) : kernel_(kernel) {}

  /// False if the statements do anything else than to store stable values on chip.
  bool trace(std::span<const Stmt> statements, const Expr& condition) {
    return std::ranges::all_of(statements,
                               [&](const Stmt& each) { return trace(each, condition); });
  }

  std::vector<Piece> pieces;

 private:
  bool trace(Stmt stmt, const Expr& condition) {
    for (Expr* expr : exprs_of(stmt)) {
      *expr = written_out(*expr);
      if (!may_run_ahead(*expr, kernel_) || has_call(*expr)) return false;
    }
    if (const auto* let = stmt.as<Let>()) {
      lets_[let->name] = let->value;
      return is_short(let->value);
    }
    if (const auto* store = stmt.as<Store>())
      return trace({*store, condition, loops_, stmt.location});
    if (const auto* branch = stmt.as<If>()) {
      return trace_apart(branch->then, both(condition, branch->condition)) &&
             trace_apart(branch->otherwise, both(condition, negation(branch->condition)));
    }
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->condition || !loop->start.constant() || !loop->end.constant())
      return false;
    forget(effects_of(stmt).writes);
    loops_.push_back({loop->name, loop->start, loop->end});
    const bool is_traced = trace_apart(loop->body, condition);
    loops_.pop_back();
    return is_traced;
  }

  bool trace(const Piece& piece) {
    const Store& store = piece.store;
    const Buffer& buffer = kernel_.buffer(store.buffer);
    forget({buffer.name});
    if (is_short(store.value)) {
      stored_.emplace_back(load(buffer.name, buffer.dtype(), store.indices),
                           cast(store.value, buffer.dtype()));
    }
    if (buffer.space == Space::Shared) pieces.push_back(piece);
    return !store.atomic && (buffer.space == Space::Shared || buffer.space == Space::Local);
  }

  /// For a block that may run any number of times.
  bool trace_apart(const Block& block, const Expr& condition) {
    const bool is_traced = trace(std::span(block), condition);
    forget(effects_of(block).writes);
    return is_traced;
  }

  void forget(const Names& buffers) {
    std::erase_if(stored_, [&](const auto& each) { return buffers.contains(each.first->name); });
  }

  [[nodiscard]] Expr written_out(const Expr& value) const {
    return rewrite(substitute(value, lets_), [&](const Expr& part) {
      const auto found = std::ranges::find(stored_, part, &std::pair<Expr, Expr>::first);
      return found != stored_.end() ? found->second : part;
    });
  }

  static bool has_call(const Expr& value) {
    return value->op == Op::Call || std::ranges::any_of(value->operands, has_call);
  }

  const Kernel& kernel_;
  Substitution lets_;
  std::vector<std::pair<Expr, Expr>> stored_;  ///< Elements, and what this thread left in them.
  std::vector<For> loops_;
};

/// `select(seen, x[row, j], 0)` as `x[select(seen, row, -1), j]`, or else nothing.
Expr with_zeros_outside(const Store& store, const Parallel& loop, const Kernel& kernel) {
  const Expr value = copied_value(store, kernel);
  if (value->op != Op::Select || value.operand(2) != zero(value->type)) return {};
  return with_other_row(copied_value({store.buffer, {}, value.operand(1)}, kernel), loop,
                        [&](const Expr& row) { return select(value.operand(0), row, -1); });
}

std::optional<Copy> copy_of(Parallel loop, const Kernel& kernel) {
  Store& store = *loop.body[0].as<Store>();
  if (const Expr element = with_zeros_outside(store, loop, kernel)) store.value = element;
  const std::optional<Copy> copy = as_one_copy({loop}, kernel);
  return copy ? copy : gather_of(loop, kernel);
}

/// Nothing where the author's threads may move wider vectors than the loop would.
std::optional<Stmt> tile_operation(Parallel loop, const Expr& condition, const Role& role,
                                   const Kernel& kernel) {
  const bool is_small = product(loop.shape()) <= role.size();
  const std::optional<Copy> copy = copy_of(loop, kernel);
  if (copy && condition.is(1) && !is_small) return Stmt{*copy};
  loop.body = when(condition, loop.body);
  return is_small || (copy && guarded_row({loop}) != nullptr) ? std::optional(Stmt{loop})
                                                              : std::nullopt;
}

class Lifter {
 public:
  Lifter(Kernel& kernel, const Roles& roles)
      : kernel_(kernel), roles_(roles), divergent_(divergent_names(kernel)) {}

  void lift_in(Block& block, const Role& role) {
    Block result;
    for (auto stmt = block.begin(); stmt != block.end();) {
      const auto end = std::find_if_not(stmt, block.end(), [&](auto& s) { return is_own(s); });
      if (const std::optional<Block> whole = lifted({stmt, end}, role)) {
        append(result, *whole);
        stmt = end;
        continue;
      }
      const Role* inner_role = roles_.of(*stmt);
      if (stmt->as<Parallel>() == nullptr && !diverges(*stmt, divergent_)) {
        for (Block* inner : blocks_of(*stmt))
          lift_in(*inner, inner_role != nullptr ? *inner_role : role);
      }
      result.push_back(std::move(*stmt++));
    }
    block = std::move(result);
  }

  Names dropped;  ///< The lets and locals that lifted statements no longer set.
  std::vector<Stmt> made;

 private:
  /// Whether the statement is only work for single threads.
  [[nodiscard]] bool is_own(const Stmt& stmt) const {
    bool all = mentions(stmt, divergent_);
    walk(stmt, [&](const Stmt& inner) { all &= is_scalar(inner) && roles_.of(inner) == nullptr; });
    return all;
  }

  std::optional<Block> lifted(const Block& run, const Role& role) {
    Tracer tracer(kernel_);
    if (!tracer.trace(run, boolean(true)) || tracer.pieces.empty()) return std::nullopt;
    Names own = declared_names(run);
    for (const std::string& name : effects_of(run).writes) {
      if (kernel_.buffer(name).space == Space::Local) own.insert(name);
    }
    Block result;
    std::vector<Region> boxes;
    for (const auto& [store, condition, around, location] : tracer.pieces) {
      const std::optional<ThreadBox> box = box_of_threads(store, around, role, kernel_);
      const auto is_apart = [&, &store = store](const Region& other) {
        return other.buffer != store.buffer || are_apart(box->region, other);
      };
      if (!box || !std::ranges::all_of(boxes, is_apart)) return std::nullopt;
      const Stmt each{Store{store.buffer, box->element(), box->by_place(store.value)}, location};
      const std::optional<Stmt> whole =
          tile_operation({box->indices, {each}}, box->by_place(condition), role, kernel_);
      if (!whole) return std::nullopt;
      result.push_back({whole->node, location});
      boxes.push_back(box->region);
    }
    if (mentions(result, own) || mentions(result, divergent_)) return std::nullopt;
    dropped.merge(own);
    append(made, result);
    return result;
  }

  Kernel& kernel_;
  const Roles& roles_;
  Names divergent_;
};

}  // namespace

void lift_loads(Kernel& kernel, const Roles& roles, Context& context) {
  Lifter lifter(kernel, roles);
  Block body = kernel.body;
  lifter.lift_in(body, roles.everyone());
  bool is_missed = false;
  walk(body, [&](const Stmt& stmt) {
    is_missed |= operands_mention(stmt, lifter.dropped) ||
                 intersect(own_effects(stmt).reads, lifter.dropped);
  });
  if (is_missed) return;
  kernel.body = std::move(body);
  for (const Stmt& stmt : lifter.made)
    context.note(stmt.location, "the whole block shares these threads' stores");
}

}  // namespace tlt
