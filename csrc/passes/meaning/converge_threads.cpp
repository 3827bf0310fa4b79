#include <algorithm>
#include <limits>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/dataflow.h"
#include "analysis/divergence.h"
#include "passes/meaning/own_values.h"
#include "passes/meaning/passes.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

/// The threads that exchange values, whatever the target's own warp.
constexpr int64_t kWarp = 32;

bool is_exchange(const Stmt& stmt) {
  return call_in(stmt, "exchange") != nullptr || call_in(stmt, "ballot") != nullptr;
}

bool meets_others(const Stmt& stmt) {
  bool meets = false;
  walk(stmt, [&](const Stmt& inner) { meets |= inner.as<Barrier>() || is_exchange(inner); });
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
      : kernel_(kernel), target_(target), divergent_(divergent_names(kernel)) {}

  /// The threads for which `active` holds run `block`. All of them reach its meetings.
  Block converge(Block block, const Expr& active) {
    Block result;
    Substitution kept;
    for (Stmt& original : block) {
      Stmt stmt = substitute(Block{std::move(original)}, kept).front();
      const Location location = stmt.location;
      for (Stmt& part : converge(std::move(stmt), active, kept)) {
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

 private:
  Block converge(Stmt stmt, const Expr& active, Substitution& kept) {
    if (stmt.as<Barrier>() != nullptr) return {std::move(stmt)};
    if (is_exchange(stmt)) return exchange(*stmt.as<Let>(), active, stmt.location);
    if (const auto* let = stmt.as<Let>()) {
      if (active.is(1) || is_arithmetic(let->value)) return {std::move(stmt)};
      Block block;
      kept[let->name] = held(let->name, let->value, active, block).get();
      return block;
    }
    if (!needs_all(stmt, !active.is(1))) return when(active, {std::move(stmt)});
    require(stmt.as<Parallel>() == nullptr, stmt.location,
            "this T.Parallel loop holds a shuffle or a vote, but its iterations belong to no "
            "particular threads. Index by T.get_thread_binding instead.");

    bool is_uniform = !diverges(stmt, divergent_);
    for (const Expr* each : exprs_of(stmt)) is_uniform &= active.is(1) || is_arithmetic(*each);
    if (is_uniform) {
      for (Block* inner : blocks_of(stmt)) *inner = converge(std::move(*inner), active);
      return {std::move(stmt)};
    }
    if (auto* loop = stmt.as<For>()) return in_step(std::move(*loop), active);
    If& branch = *stmt.as<If>();
    Block block;
    const Expr taken = held("taken", branch.condition, active, block).get();
    Block then = converge(std::move(branch.then), taken);
    Block otherwise = converge(std::move(branch.otherwise), both(active, negation(taken)));
    append(block, side_by_side(std::move(then), std::move(otherwise)));
    return block;
  }

  /// The value where a thread is active, and zero elsewhere.
  Cell held(const std::string& hint, const Expr& value, const Expr& active, Block& block) {
    Cell cell(kernel_, hint + "_own", value->type);
    divergent_.insert(cell.name());
    if (!active.is(1)) block.push_back(cell.set(0));
    append(block, when(active, {cell.set(value)}));
    return cell;
  }

  /// The block repeats the loop until no thread has an iteration left.
  Block in_step(For loop, const Expr& active) {
    Block block;
    const Cell index = held(loop.name, cast(loop.start, loop.variable()->type), active, block);
    const Cell end = held("end", loop.end, active, block);
    const Cell running = held("running", boolean(true), active, block);
    const Cell any(kernel_, "any_running", DType::Bool);
    const std::string count =
        kernel_.add_buffer("running_threads", Space::Shared, DType::Int32, {1}).name;
    const Expr goes_on =
        both(less(index.get(), end.get()), loop.condition ? loop.condition : boolean(true));
    const Block test = joined({when(running.get(), {running.set(goes_on)}),
                               {{Store{count, {0}, 0}}},
                               when(running.get(), {{Store{count, {0}, 1, true}}}),
                               {any.set(less(0, load(count, DType::Int32, {0})))}});
    For steps{kernel_.fresh_name("step"), 0, std::numeric_limits<int32_t>::max()};
    steps.condition = any.get();
    steps.body = joined(
        {converge(substitute(std::move(loop.body), {{loop.name, index.get()}}), running.get()),
         when(running.get(), {index.set(index.get() + 1)}), test});
    return joined({block, test, {{std::move(steps)}}});
  }

  Block exchange(const Let& let, const Expr& active, const Location& location) {
    const Exprs& operands = let.value->operands;
    const bool is_ballot = let.value->name == "ballot";
    require(!kernel_.thread.empty() && operands.size() == (is_ballot ? 2 : 3), location, "`$",
            let.value->name, "` has the wrong operands");
    Block block;
    Expr result;
    if (is_ballot) {
      const Expr vote = cast(cast(operands[0], DType::Bool), DType::UInt32);
      const Expr bit = apply(Op::ShiftLeft, {vote, kernel_.thread_variable() % kWarp});
      const Cell votes = held("votes", bit, active, block);
      for (int64_t distance = 1; distance < kWarp; distance *= 2) {
        const Expr others = from_lane(votes.get(), distance, block);
        block.push_back(votes.set(apply(Op::Or, {votes.get(), others})));
      }
      result = votes.get();
      // In a warp that lacks some lanes, only the first is sure to have heard of every vote.
      if (kernel_.thread_count() % kWarp != 0)
        result = from_lane(result, kernel_.thread_variable() % kWarp, block);
    } else {
      const DType type = operands[0]->type;
      const DType wide = is_float(type) ? DType::Float32 : std::max(type, DType::Int32);
      const Expr sent = held("sent", cast(operands[0], wide), active, block).get();
      Expr distance = cast(operands[1], DType::Int32);
      if (!is_arithmetic(distance)) distance = held("distance", distance, active, block).get();
      result = from_lane(sent, distance % kWarp, block);
    }
    block.push_back({Let{let.name, cast(result, let.value->type)}});
    return block;
  }

  /// What the thread `thread ^ distance` has as `value`.
  Expr from_lane(const Expr& value, const Expr& distance, Block& block) {
    // RDNA's shuffle needs one distance for the whole wave.
    const bool has_shuffle =
        target_.platform == Platform::Cuda ||
        (target_.platform == Platform::Hip && (target_.lanes > kWarp || distance.constant()));
    if (has_shuffle && kernel_.thread_count() % target_.lanes == 0)
      return call("shuffle_xor", {value, distance}, {}, value->type);
    std::string& cells = cells_[value->type];
    if (cells.empty()) {
      const int64_t threads = round_up(kernel_.thread_count(), kWarp);
      cells = kernel_.add_buffer("exchanged", Space::Shared, value->type, {threads}).name;
    }
    const Expr thread = kernel_.thread_variable();
    block.push_back({Store{cells, {thread}, value}});
    const Expr other = thread ^ distance;
    return load(cells, value->type, {select(less(other, kernel_.threads), other, thread)});
  }

  Kernel& kernel_;
  const Target& target_;
  Names divergent_;
  std::map<DType, std::string> cells_;
};

}  // namespace

void converge_threads(Kernel& kernel, Context& context) {
  Converger converger(kernel, context.target);
  const auto needs_all = [&](const Stmt& stmt) { return converger.needs_all(stmt, false); };
  if (std::ranges::none_of(kernel.body, needs_all)) return;
  kernel.body = converger.converge(std::move(kernel.body), boolean(true));
}

}  // namespace tlt
