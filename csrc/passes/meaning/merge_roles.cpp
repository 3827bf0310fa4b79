#include <algorithm>
#include <bit>
#include <utility>

#include "analysis/divergence.h"
#include "ir/foreign.h"
#include "ir/merges.h"
#include "passes/meaning/hold_handovers.h"
#include "passes/meaning/lift_loads.h"
#include "passes/meaning/order_roles.h"
#include "passes/meaning/own_values.h"
#include "passes/meaning/passes.h"
#include "passes/meaning/take_turns.h"
#include "support/error.h"

namespace tlt {
namespace {

/// Puts `if $together(FIRST, COUNT)` around each tile operation that the threads of a role divide,
/// but may not all reach.
void mark_tile_operations(Block& block, const Role& role, bool some_threads, const Roles& roles,
                          const Kernel& kernel, const Names& divergent) {
  for (Stmt& stmt : block) {
    if (!is_divided(stmt, kernel, divergent)) {
      const bool parts = some_threads || diverges(stmt, divergent);
      const Role* inner_role = roles.of(stmt);
      for (Block* inner : blocks_of(stmt)) {
        mark_tile_operations(*inner, inner_role != nullptr ? *inner_role : role, parts, roles,
                             kernel, divergent);
      }
    } else if (some_threads && role.size() > 1) {
      const Exprs threads{role.first_of_range(), role.size()};
      stmt = {If{call("together", threads, {}, DType::Bool), {stmt}, {}}, stmt.location};
    }
  }
}

/// Leaves under a role's condition only what differs between its threads.
class Merger {
 public:
  Merger(Kernel& kernel, const Roles& roles)
      : kernel_(kernel), roles_(roles), divergent_(divergent_names(kernel)) {}

  Block merged(Block block, const Role& role) {
    Block result;
    Substitution kept;
    for (Stmt& original : block) {
      Stmt stmt = substitute(Block{std::move(original)}, kept).front();
      if (diverges(stmt, divergent_)) {
        append(result, in_own_threads(std::move(stmt), role, kept));
      } else if (is_signal(stmt)) {
        append(result, counted(stmt, role));
      } else {
        const Role* inner_role = roles_.of(stmt);
        for (Block* inner : blocks_of(stmt))
          *inner = merged(std::move(*inner), inner_role != nullptr ? *inner_role : role);
        result.push_back(std::move(stmt));
      }
    }
    return result;
  }

 private:
  Block in_own_threads(Stmt stmt, const Role& role, Substitution& kept) {
    Block block{std::move(stmt)};
    update(block, [&](Stmt& inner) {
      require(!is_signal(inner), inner.location,
              "the threads of a role may disagree on this barrier, or on whether they reach it. "
              "Choose it by a branch on the thread's index alone.");
      if (const Role* inner_role = roles_.of(inner))
        inner.as<If>()->condition = inner_role->condition;
    });
    if (role.condition.is(1)) return block;
    const Location location = block.front().location;
    if (const auto* let = block.front().as<Let>()) {
      const Cell cell(kernel_, let->name + "_own", let->value->type);
      divergent_.insert(cell.name());
      kept[let->name] = cell.get();
      block.push_back(cell.set(let->variable(), location));
    }
    share_among(kernel_, block.front(), role.first_of_range(), role.size(), divergent_);
    return {{If{role.condition, std::move(block), {}}, location}};
  }

  /// A barrier is its number of arrivals so far. `count` of them end a phase.
  Block counted(const Stmt& stmt, const Role& role) {
    const Node& signal = *stmt.as<Evaluate>()->call;
    const size_t arity = signal.name == "arrive" ? 1 : signal.name == "meet" ? 2 : 3;
    require(signal.operands.size() == arity && signal.operands[0]->op == Op::Load, stmt.location,
            "`$", signal.name, "` has the wrong operands");
    const Expr& arrivals = signal.operands[0];
    const Stmt arrive{Store{arrivals->name, arrivals->operands, arrivals + role.size()},
                      stmt.location};
    if (signal.name == "arrive") return {arrive};
    const Expr& count = signal.operands[1];
    const auto until = [&](const Expr& condition) {
      return Stmt{Evaluate{call("until", {condition})}, stmt.location};
    };
    if (signal.name == "wait")
      return {until(negation(equal(arrivals / count % 2, signal.operands[2] % 2)))};
    if (count.is(role.size())) return {{Barrier{}, stmt.location}};
    const Cell phase(kernel_, "phase", DType::Int32);
    return {phase.set(arrivals / count), arrive, until(less(phase.get(), arrivals / count))};
  }

  Kernel& kernel_;
  const Roles& roles_;
  Names divergent_;
};

/// Marks the threads that have code of their own. Returns false if that may be any of them.
bool find_busy(const Block& block, const Kernel& kernel, const Names& divergent,
               std::vector<bool>& busy) {
  return std::ranges::all_of(block, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    if (store != nullptr && kernel.buffer(store->buffer).space == Space::Local) return true;
    const auto* branch = stmt.as<If>();
    if (branch != nullptr && branch->otherwise.empty() && diverges(stmt, divergent) &&
        is_of_thread(branch->condition, kernel)) {
      for (int thread = 0; thread < kernel.thread_count(); ++thread) {
        if (!substitute(branch->condition, {{kernel.thread, thread}}).is(0)) busy[thread] = true;
      }
      return true;
    }
    return !diverges(stmt, divergent) &&
           std::ranges::all_of(blocks_of(stmt), [&](const Block* inner) {
             return find_busy(*inner, kernel, divergent, busy);
           });
  });
}

/// Leaves the block its first `count` threads or its last, if the others have no code of their own.
void keep_busy_threads(Kernel& kernel, int count) {
  constexpr int kWidestWarp = 64;
  const int spare = kernel.thread_count() - count;
  bool names_threads = false;  // As a shuffle does. The other calls see only their operands.
  for (const Stmt& stmt : kernel.body) {
    walk_exprs(stmt, [&](const Expr& expr) {
      names_threads |= expr->op == Op::Call && !foreign_of(expr) && !merge_of(expr);
    });
  }
  std::vector busy(kernel.thread_count(), false);
  if (names_threads || spare % kWidestWarp != 0 ||
      !find_busy(kernel.body, kernel, divergent_names(kernel), busy))
    return;
  for (const int first : {0, spare}) {
    const auto kept = busy.begin() + first;
    if (std::count(kept, kept + count, true) < std::ranges::count(busy, true)) continue;
    kernel.threads = count;
    kernel.body = substitute(kernel.body, {{kernel.thread, kernel.thread_variable() + first}});
    return;
  }
}

}  // namespace

void merge_roles(Kernel& kernel, Context& context) {
  const Roles roles(kernel);
  const auto mark = [&] {
    mark_tile_operations(kernel.body, roles.everyone(), false, roles, kernel,
                         divergent_names(kernel));
  };
  if (!roles.any()) return mark();
  context.note(kernel.location, "the whole block does the work of each hand-written role");
  kernel.body = roles.body;
  separate_locals(kernel, roles);
  if (context.options.optimizes) lift_loads(kernel, roles, context);
  mark();
  Block merged = Merger(kernel, roles).merged(kernel.body, roles.everyone());
  std::optional<Block> ordered =
      context.options.optimizes ? order_roles(merged, kernel, roles) : std::nullopt;
  if (ordered) {
    kernel.body = *std::move(ordered);
    hold_handovers(kernel, context);
  } else {
    context.note(kernel.location, "the roles take turns: no fixed order suits them");
    kernel.body = take_turns(std::move(merged), kernel, roles);
  }
  // Tiles divide best among a power of two, and a producer's threads are no longer needed.
  const auto count = static_cast<int>(std::bit_floor(static_cast<uint32_t>(kernel.thread_count())));
  if (!names_in(kernel.body).contains(kernel.thread)) {
    kernel.thread.clear();
    kernel.threads = count;
  } else if (context.options.optimizes && count < kernel.thread_count()) {
    keep_busy_threads(kernel, count);
  }
}

}  // namespace tlt
