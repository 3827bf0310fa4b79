#include "passes/meaning/order_roles.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "analysis/effects.h"
#include "passes/meaning/own_values.h"

namespace tlt {
namespace {

constexpr int64_t kMostStatements = 1 << 17;  ///< That the whole search may run.

/// The locals on which a wait may depend: barriers, and what chooses among them.
Names signal_buffers(const Block& block, const Kernel& kernel) {
  Names names;
  for (size_t before = 1; before != names.size();) {
    before = names.size();
    walk(block, [&](const Stmt& stmt) {
      const auto* let = stmt.as<Let>();
      bool matters = let != nullptr && names.contains(let->name);
      walk(stmt, [&](const Stmt& inner) {
        matters |=
            call_in(inner, "until") != nullptr || intersect(own_effects(inner).writes, names);
      });
      if (!matters) return;
      for (const Expr* expr : exprs_of(stmt)) names.merge(names_in(*expr));
    });
  }
  std::erase_if(names, [&](const std::string& name) {
    return kernel.find_buffer(name) == nullptr || kernel.buffer(name).space != Space::Local;
  });
  return names;
}

/// What the whole search shares.
struct Search {
  const Kernel& kernel;
  const Roles& roles;
  Names buffers;
  int64_t statements_left = kMostStatements;

  [[nodiscard]] bool signals(const Stmt& stmt) const {
    bool found = false;
    walk(stmt, [&](const Stmt& inner) {
      found |= call_in(inner, "until") != nullptr || intersect(own_effects(inner).writes, buffers);
    });
    return found;
  }
};

/// Runs the statements that signal, on numbers.
class Counts {
 public:
  explicit Counts(Search& search) : search_(&search) {}

  /// False if a wait would block, or if something that matters is no number.
  bool run(const Stmt& stmt) {
    if (--search_->statements_left < 0) return false;
    if (const auto* let = stmt.as<Let>()) {
      define(let->name, number(let->value));
      return true;
    }
    if (!search_->signals(stmt)) return true;
    if (const Node* wait = call_in(stmt, "until")) return number(wait->operands[0]) == 1;
    if (const auto* store = stmt.as<Store>()) return run(*store);
    if (const auto* fill = stmt.as<Fill>()) return run(*fill);
    if (const auto* loop = stmt.as<For>()) return run(*loop);
    const auto* branch = stmt.as<If>();
    if (branch == nullptr) return false;
    const auto taken = search_->roles.of(stmt) != nullptr ? 1 : number(branch->condition);
    return taken && run(*taken != 0 ? branch->then : branch->otherwise);
  }

  void define(const std::string& name, std::optional<int64_t> value) { variables_[name] = value; }

  [[nodiscard]] std::optional<int64_t> number(const Expr& value) const {
    const auto known = [&](const Expr& expr) -> std::optional<int64_t> {
      if (expr->op == Op::Variable && variables_.contains(expr->name))
        return variables_.at(expr->name);
      if (expr->op != Op::Load || expr->operands.size() != 1 || !expr.operand(0).constant())
        return std::nullopt;
      const auto cell = cells_.find({expr->name, expr.operand(0)->integer});
      return cell != cells_.end() ? std::optional(cell->second) : std::nullopt;
    };
    return rewrite(value,
                   [&](const Expr& expr) {
                     const std::optional<int64_t> found = known(expr);
                     return found ? integer(*found, expr->type) : expr;
                   })
        .constant();
  }

 private:
  bool run(const Block& block) {
    return std::ranges::all_of(block, [&](const Stmt& stmt) { return run(stmt); });
  }

  bool run(const Store& store) {
    return !store.atomic && store.indices.size() == 1 &&
           set(store.buffer, number(store.indices[0]), store.value);
  }

  bool run(const Fill& fill) {
    const Buffer& buffer = search_->kernel.buffer(fill.target.buffer);
    bool is_known = buffer.rank() == 1 && fill.target == buffer.whole();
    for (int64_t i = 0; is_known && i < buffer.elements(); ++i)
      is_known = set(buffer.name, i, fill.value);
    return is_known;
  }

  bool run(const For& loop) {
    const std::optional<int64_t> start = number(loop.start);
    const std::optional<int64_t> end = number(loop.end);
    if (!start || !end || loop.condition) return false;
    for (int64_t step = *start; step < *end; ++step) {
      define(loop.name, step);
      if (!run(loop.body)) return false;
    }
    return true;
  }

  bool set(const std::string& buffer, std::optional<int64_t> index, const Expr& value) {
    const auto found = number(cast(value, search_->kernel.buffer(buffer).dtype()));
    if (index && found) cells_[{buffer, *index}] = *found;
    return index && found;
  }

  Search* search_;
  std::map<std::string, std::optional<int64_t>> variables_;
  std::map<std::pair<std::string, int64_t>, int64_t> cells_;
};

/// A role's statements that have no place in the order yet.
struct Lane {
  const Role* role;
  std::deque<Stmt> rest;
};

class Orderer {
 public:
  explicit Orderer(Search& search) : search_(search) {}

  /// Leaves `counts` as the result would.
  std::optional<Block> ordered(std::vector<Lane> lanes, Counts& counts) {
    Block result;
    for (open_marks(lanes); !lanes.empty(); open_marks(lanes)) {
      if (!take_one_turn(lanes, counts, result) && !fuse_loops(lanes, counts, result))
        return std::nullopt;
    }
    return result;
  }

 private:
  /// Drops the lanes that have ended. A mark at the head of one becomes a lane before it.
  void open_marks(std::vector<Lane>& lanes) const {
    for (auto lane = lanes.begin(); lane != lanes.end();) {
      if (lane->rest.empty()) {
        lane = lanes.erase(lane);
      } else if (const Role* role = search_.roles.of(lane->rest.front())) {
        const Block body = lane->rest.front().as<If>()->then;
        lane->rest.pop_front();
        lane = lanes.insert(lane, {role, {body.begin(), body.end()}});
      } else {
        ++lane;
      }
    }
  }

  /// A thread does its statements in the program's order.
  static bool is_free(const std::vector<Lane>& lanes, const Lane& lane) {
    return std::none_of(lanes.data(), &lane,
                        [&](const Lane& earlier) { return earlier.role->overlaps(*lane.role); });
  }

  [[nodiscard]] const For* signalling_loop(const Lane& lane) const {
    return search_.signals(lane.rest.front()) ? lane.rest.front().as<For>() : nullptr;
  }

  bool take_one_turn(std::vector<Lane>& lanes, Counts& counts, Block& result) const {
    for (Lane& lane : lanes) {
      if (!is_free(lanes, lane) || signalling_loop(lane) != nullptr) continue;
      Counts trial = counts;
      if (!trial.run(lane.rest.front())) continue;
      counts = std::move(trial);
      result.push_back(std::move(lane.rest.front()));
      lane.rest.pop_front();
      return true;
    }
    return false;
  }

  bool fuse_loops(std::vector<Lane>& lanes, Counts& counts, Block& result) {
    std::vector<Lane*> members;
    std::vector<Lane> bodies;
    Stmt fused;
    for (Lane& lane : lanes) {
      const For* loop = is_free(lanes, lane) ? signalling_loop(lane) : nullptr;
      if (loop == nullptr || loop->condition) continue;
      if (members.empty()) fused = lane.rest.front();
      const For& first = *fused.as<For>();
      if (loop->start != first.start || loop->end != first.end) continue;
      const Block body = substitute(loop->body, {{loop->name, first.variable()}});
      members.push_back(&lane);
      bodies.push_back({lane.role, {body.begin(), body.end()}});
    }
    if (members.empty()) return false;

    For& loop = *fused.as<For>();
    const std::optional<int64_t> start = counts.number(loop.start);
    Counts probe = counts;
    for (int64_t step = 0; start && step < 2; ++step) {  // The first often skips a wait.
      probe.define(loop.name, *start + step);
      std::optional<Block> body = ordered(bodies, probe);
      if (!body) return false;
      loop.body = *std::move(body);
      Counts trial = counts;
      if (!trial.run(fused)) continue;
      counts = std::move(trial);
      result.push_back(std::move(fused));
      for (Lane* lane : members) lane->rest.pop_front();
      return true;
    }
    return false;
  }

  Search& search_;
};

}  // namespace

std::optional<Block> order_roles(const Block& block, const Kernel& kernel, const Roles& roles) {
  Search search{kernel, roles, signal_buffers(block, kernel)};
  Counts counts(search);
  std::optional<Block> result =
      Orderer(search).ordered({{&roles.everyone(), {block.begin(), block.end()}}}, counts);
  if (!result) return std::nullopt;
  rewrite(*result, [&](Stmt stmt) -> Block {
    if (roles.of(stmt) != nullptr) return std::move(stmt.as<If>()->then);
    return call_in(stmt, "until") != nullptr ? Block{} : Block{std::move(stmt)};
  });
  return result;
}

}  // namespace tlt
