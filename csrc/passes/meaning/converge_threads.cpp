#include <algorithm>
#include <limits>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/dataflow.h"
#include "analysis/divergence.h"
#include "passes/meaning/exchanges.h"
#include "passes/meaning/passes.h"
#include "support/error.h"

namespace tlt {
namespace {

bool meets_others(const Stmt& stmt) {
  bool meets = false;
  walk(stmt, [&](const Stmt& inner) {
    meets |= inner.as<Barrier>() || is_exchange(inner) || together_in(inner) != nullptr;
  });
  return meets;
}

/// Whether one statement in `stmt` may store to an element of a shared tile that another statement
/// touches from another thread. It does not if some index is the thread's in all of them.
bool hands_over(const Stmt& stmt, const Kernel& kernel) {
  std::map<std::string, std::vector<Exprs>> places;
  const Block block{stmt};
  for (const ElementAccess& access : element_accesses(block))
    places[access.buffer].push_back(access.indices);
  return std::ranges::any_of(effects_of(stmt).writes, [&](const std::string& name) {
    const Buffer& tile = kernel.buffer(name);
    if (tile.space != Space::Shared || count_uses(block, name) < 2) return false;
    for (int i = 0; i < tile.rank() && !places[name].empty(); ++i) {
      const auto is_own = [&](const Exprs& at) { return at[i] == kernel.thread_variable(); };
      if (std::ranges::all_of(places[name], is_own)) return false;
    }
    return true;
  });
}

/// The two sides of a branch, which wait for each other at their first barriers, and so on.
Block side_by_side(Block first, Block second) {
  const auto is_barrier = [](const Stmt& stmt) { return stmt.as<Barrier>() != nullptr; };
  Block result;
  auto next = second.begin();
  for (Stmt& stmt : first) {
    const auto met = is_barrier(stmt) ? std::find_if(next, second.end(), is_barrier) : second.end();
    if (met != second.end()) {
      result.insert(result.end(), next, met);
      next = met + 1;
    }
    result.push_back(std::move(stmt));
  }
  result.insert(result.end(), next, second.end());
  return result;
}

class Converger {
 public:
  Converger(Kernel& kernel, const Target& target)
      : kernel_(kernel),
        divergent_(divergent_names(kernel)),
        varying_(divergent_),
        exchanger_(kernel, target, divergent_) {}

  void run() {
    walk(kernel_.body, [](const Stmt& stmt) {
      require(stmt.as<Parallel>() == nullptr || !meets_others(stmt), stmt.location,
              "this T.Parallel loop holds a shuffle or a vote, but its iterations belong to no "
              "particular threads. Index by T.get_thread_binding instead.");
    });
    const auto is_met = [&](const Stmt& stmt) { return needs_all(stmt, false); };
    if (std::ranges::none_of(kernel_.body, is_met)) return;
    const Block body = converge(std::move(kernel_.body), boolean(true));
    kernel_.body = joined({exchanger_.prologue(), body});
  }

 private:
  /// The threads for which `active` holds run `block`. All of them reach its meetings.
  Block converge(Block block, const Expr& active) {
    Block result;
    Substitution kept;
    Expr present;
    if (splits_warps(active) && std::ranges::any_of(block, is_exchange))
      present = exchanger_.ballot(active, boolean(true), result);
    for (Stmt& original : block) {
      Stmt stmt = substitute(Block{std::move(original)}, kept).front();
      const Location location = stmt.location;
      for (Stmt& part : converge(std::move(stmt), active, present, kept)) {
        if (part.location.file.empty()) part.location = location;
        result.push_back(std::move(part));
      }
    }
    return result;
  }

  /// Whether all threads must go through the statement together: it holds a meeting, or a branch
  /// whose statements need a barrier between them. A thread's own loop is its author's to order.
  [[nodiscard]] bool needs_all(const Stmt& stmt, bool is_masked) const {
    if (meets_others(stmt)) return true;
    const auto* branch = stmt.as<If>();
    if (divergent_.empty() || (branch == nullptr && stmt.as<For>() == nullptr)) return false;
    const bool parts = diverges(stmt, divergent_);
    if (branch == nullptr ? parts
                          : parts && branch->otherwise.empty() &&
                                names_one_thread(branch->condition, kernel_, divergent_))
      return false;
    if (is_masked || parts) return hands_over(stmt, kernel_);
    return std::ranges::any_of(blocks_of(stmt), [&](const Block* inner) {
      return std::ranges::any_of(*inner, [&](const Stmt& each) { return needs_all(each, false); });
    });
  }

  Block converge(Stmt stmt, const Expr& active, const Expr& present, Substitution& kept) {
    if (stmt.as<Barrier>() != nullptr) return {std::move(stmt)};
    if (is_exchange(stmt)) return exchanger_.lowered(stmt, active, present);
    if (together_in(stmt) != nullptr) return all_or_none(std::move(stmt), active);
    if (const auto* let = stmt.as<Let>()) {
      if (!splits_warps(let->value)) varying_.erase(let->name);
      if (active.is(1) || is_arithmetic(let->value)) return {std::move(stmt)};
      Block block;
      kept[let->name] = own(let->name, let->value, active, block).get();
      return block;
    }
    if (!needs_all(stmt, !active.is(1))) return when(active, {std::move(stmt)});

    bool is_uniform = !diverges(stmt, divergent_);
    for (const Expr* each : exprs_of(stmt)) is_uniform &= active.is(1) || is_arithmetic(*each);
    if (is_uniform) {
      for (Block* inner : blocks_of(stmt)) *inner = converge(std::move(*inner), active);
      return {std::move(stmt)};
    }
    if (auto* loop = stmt.as<For>()) return in_step(std::move(*loop), active);
    If& branch = *stmt.as<If>();
    Block block;
    const Expr taken = own("taken", branch.condition, active, block).get();
    Block then = converge(std::move(branch.then), taken);
    Block otherwise = converge(std::move(branch.otherwise), both(active, negation(taken)));
    append(block, side_by_side(std::move(then), std::move(otherwise)));
    return block;
  }

  [[nodiscard]] bool splits_warps(const Expr& value) const {
    return !is_same_in_warp(value, kernel_, varying_);
  }

  Cell own(const std::string& hint, const Expr& value, const Expr& active, Block& block) {
    Cell cell = held(kernel_, hint, value, active, block);
    divergent_.insert(cell.name());
    if (splits_warps(value) || splits_warps(active)) varying_.insert(cell.name());
    return cell;
  }

  /// The number of active threads.
  Expr count_of(const Expr& active, const std::string& hint, Block& block) {
    const std::string count = kernel_.add_buffer(hint, Space::Shared, DType::Int32, {1}).name;
    block.push_back({Store{count, {0}, 0}});
    append(block, when(active, {{Store{count, {0}, 1, true}}}));
    return load(count, DType::Int32, {0});
  }

  /// If only some of the threads that divide a tile operation reached it, its result would depend
  /// on which elements each has. That is each target's own choice, so the launch fails.
  Block all_or_none(Stmt marked, const Expr& active) {
    const Exprs threads = together_in(marked)->operands;
    const Expr& first = threads[0];
    const Expr& size = threads[1];
    Block& body = marked.as<If>()->then;
    Block block;
    const Cell arrived(kernel_, "arrived", DType::Int32);
    const Expr count = count_of(active, "arrived_threads", block);
    block.push_back(arrived.set(count));
    append(block, abort_unless(equal(arrived.get() % size, 0), marked.location,
                               "only some of the threads that share this tile operation or "
                               "T.Parallel loop reach it. Use T.serial for a thread's own work."));
    if (!mentions(body, divergent_))
      return joined({block, when(less(0, arrived.get()), std::move(body))});

    if (kernel_.thread.empty()) divergent_.insert(kernel_.thread = kernel_.fresh_name("thread"));
    for (Stmt& stmt : body) share_among(kernel_, stmt, first->integer, size->integer, divergent_);
    return joined({block, converge(std::move(body), active)});
  }

  /// The block repeats the loop until no thread has an iteration left.
  Block in_step(For loop, const Expr& active) {
    Block block;
    const Cell index = own(loop.name, cast(loop.start, loop.variable()->type), active, block);
    const Cell end = own("end", loop.end, active, block);
    const Cell running = own("running", boolean(true), active, block);
    const Cell any(kernel_, "any_running", DType::Bool);
    const Expr goes_on =
        both(less(index.get(), end.get()), loop.condition ? loop.condition : boolean(true));
    if (splits_warps(goes_on)) varying_.insert({index.name(), running.name()});
    Block test = when(running.get(), {running.set(goes_on)});
    const Expr count = count_of(running.get(), "running_threads", test);
    test.push_back(any.set(less(0, count)));
    For steps{kernel_.fresh_name("step"), 0, std::numeric_limits<int32_t>::max()};
    steps.condition = any.get();
    steps.body = joined(
        {converge(substitute(std::move(loop.body), {{loop.name, index.get()}}), running.get()),
         when(running.get(), {index.set(index.get() + 1)}), test});
    return joined({block, test, {{std::move(steps)}}});
  }

  Kernel& kernel_;
  Names divergent_;
  Names varying_;  ///< Those of them that may differ within a warp.
  Exchanger exchanger_;
};

}  // namespace

void converge_threads(Kernel& kernel, Context& context) { Converger(kernel, context.target).run(); }

}  // namespace tlt
