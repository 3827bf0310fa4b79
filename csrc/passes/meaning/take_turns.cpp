#include "passes/meaning/take_turns.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "analysis/effects.h"
#include "passes/meaning/own_values.h"

namespace tlt {
namespace {

constexpr int64_t kDone = -1;
constexpr int64_t kLongestUnrolled = 16;

bool waits(const Stmt& stmt) {
  bool found = false;
  walk(stmt, [&](const Stmt& inner) { found |= call_in(inner, "until") != nullptr; });
  return found;
}

Block deadlock_unless(const Expr& condition, const Location& location) {
  return abort_unless(condition, location, "deadlock: a wait for a barrier never ends");
}

/// Where nothing else can run in the meantime, a wait must already be over.
Block in_order(Block block, const Roles& roles) {
  rewrite(block, [&](Stmt stmt) -> Block {
    if (roles.of(stmt) != nullptr) return std::move(stmt.as<If>()->then);
    const Node* wait = call_in(stmt, "until");
    return wait != nullptr ? deadlock_unless(wait->operands[0], stmt.location) : Block{stmt};
  });
  return block;
}

struct Task {
  const Role* role;
  Block body;
};

/// Each run of statements in one role, in the program's order.
void find_tasks(Block block, const Role* role, const Roles& roles, std::vector<Task>& tasks) {
  for (Stmt& stmt : block) {
    if (const Role* inner = roles.of(stmt); inner != nullptr && (role == nullptr || waits(stmt))) {
      find_tasks(std::move(stmt.as<If>()->then), inner, roles, tasks);
      continue;
    }
    if (tasks.empty() || tasks.back().role != role) tasks.push_back({role, {}});
    tasks.back().body.push_back(std::move(stmt));
  }
}

class Coroutine {
 public:
  /// `values` holds what stands for the lets and the loop indices that outlive a piece.
  Coroutine(Kernel& kernel, const Roles& roles, Substitution& values, const Expr& may_start)
      : kernel_(kernel), roles_(roles), values_(values), next_(kernel, "next", DType::Int32) {
    pieces_.push_back({may_start, {}});
  }

  void add(const Block& block) {
    for (const Stmt& stmt : block) add(stmt);
  }

  [[nodiscard]] const Cell& next() const { return next_; }

  Block finish(const Cell& moved) {
    emit(next_.set(kDone));
    Block block;
    for (int64_t number = 0; auto& [gate, body] : pieces_) {
      body.push_back(moved.set(1));
      append(block, when(both(equal(next_.get(), number++), gate), std::move(body)));
    }
    return block;
  }

 private:
  struct Piece {
    Expr gate;
    Block body;
  };

  void emit(Stmt stmt) { pieces_.back().body.push_back(std::move(stmt)); }

  /// Returns the number of the new piece. The last one must say where it leads.
  int64_t open(const Expr& gate = boolean(true)) {
    pieces_.push_back({gate, {}});
    return std::ssize(pieces_) - 1;
  }

  void lead(int64_t from, const Expr& to) { pieces_[from].body.push_back(next_.set(to)); }
  [[nodiscard]] int64_t current() const { return std::ssize(pieces_) - 1; }
  [[nodiscard]] Expr value(const Expr& expr) const { return substitute(expr, values_); }

  Cell kept(const std::string& name, const Expr& start, const Location& location) {
    Cell cell(kernel_, name + "_kept", start->type);
    emit(cell.set(value(start), location));
    return cell;
  }

  void add(const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) {
      const bool repeats = is_arithmetic(let->value) && is_short(value(let->value));
      const Expr held =
          repeats ? value(let->value) : kept(let->name, let->value, stmt.location).get();
      values_[let->name] = held;
    } else if (!waits(stmt)) {
      append(pieces_.back().body, in_order(substitute(Block{stmt}, values_), roles_));
    } else if (const Node* wait = call_in(stmt, "until")) {
      lead(current(), current() + 1);
      open(value(wait->operands[0]));
    } else if (const auto* loop = stmt.as<For>()) {
      add_loop(*loop, stmt.location);
    } else {
      add_branch(*stmt.as<If>(), roles_.of(stmt) != nullptr);
    }
  }

  void add_branch(const If& branch, bool is_mark) {
    const Expr condition = is_mark ? boolean(true) : value(branch.condition);
    if (condition.constant()) return add(condition.is(1) ? branch.then : branch.otherwise);
    const int64_t test = current();
    const int64_t then = open();
    add(branch.then);
    const int64_t otherwise = open();
    add(branch.otherwise);
    const int64_t after = open();
    lead(test, select(condition, then, otherwise));
    lead(otherwise - 1, after);
    lead(after - 1, after);
  }

  void add_loop(const For& loop, const Location& location) {
    const auto start = value(loop.start).constant();
    const auto end = value(loop.end).constant();
    const DType type = loop.variable()->type;
    if (loop.kind == For::Kind::Unrolled && !loop.condition && start && end &&
        *end - *start <= kLongestUnrolled) {
      for (int64_t index = *start; index < *end; ++index) {
        values_[loop.name] = integer(index, type);
        add(loop.body);
      }
      return;
    }
    const Cell index = kept(loop.name, cast(loop.start, type), location);
    const Expr stop = end ? Expr(*end) : kept("end", loop.end, location).get();
    const Expr goes_on =
        both(less(index.get(), stop), loop.condition ? value(loop.condition) : boolean(true));
    values_[loop.name] = index.get();
    const int64_t body = open();
    add(loop.body);
    emit(index.set(index.get() + 1));
    const int64_t after = open();
    for (const int64_t from : {body - 1, after - 1}) lead(from, select(goes_on, body, after));
  }

  Kernel& kernel_;
  const Roles& roles_;
  Substitution& values_;
  Cell next_;
  std::vector<Piece> pieces_;
};

/// `marks` are roles that follow each other in the program.
Block interleave(Block marks, Kernel& kernel, const Roles& roles) {
  std::vector<Task> tasks;
  find_tasks(marks, nullptr, roles, tasks);
  if (tasks.size() < 2 || std::ranges::none_of(marks, waits))
    return in_order(std::move(marks), roles);

  const Cell moved(kernel, "moved", DType::Bool);
  For rounds{kernel.fresh_name("round"), 0, std::numeric_limits<int32_t>::max()};
  rounds.condition = moved.get();
  rounds.body = {moved.set(0)};
  Block start{moved.set(1)};
  Substitution values;
  Exprs done;
  Expr all_done = boolean(true);
  for (const Task& task : tasks) {
    Expr may_start = boolean(true);
    for (size_t earlier = 0; earlier < done.size(); ++earlier) {
      if (tasks[earlier].role->overlaps(*task.role)) may_start = both(may_start, done[earlier]);
    }
    Coroutine coroutine(kernel, roles, values, may_start);
    coroutine.add(task.body);
    append(rounds.body, coroutine.finish(moved));
    start.push_back(coroutine.next().set(0));
    all_done = both(all_done, done.emplace_back(equal(coroutine.next().get(), kDone)));
  }
  const Location& location = marks.front().location;
  return joined({start, {{std::move(rounds), location}}, deadlock_unless(all_done, location)});
}

/// Whether a statement between roles may as well come before them.
bool is_independent(const Stmt& stmt, const Block& marks, const Kernel& kernel) {
  const auto* store = stmt.as<Store>();
  const bool is_private = stmt.as<Let>() != nullptr ||
                          (store != nullptr && kernel.buffer(store->buffer).space == Space::Local);
  return is_private && !effects_of(stmt).conflicts_with(with_aliases(effects_of(marks), kernel));
}

}  // namespace

Block take_turns(Block block, Kernel& kernel, const Roles& roles) {
  Block result;
  Block marks;
  for (Stmt& stmt : block) {
    if (roles.of(stmt) != nullptr) {
      marks.push_back(std::move(stmt));
      continue;
    }
    if (!is_independent(stmt, marks, kernel))
      append(result, interleave(std::exchange(marks, {}), kernel, roles));
    for (Block* inner : blocks_of(stmt)) *inner = take_turns(std::move(*inner), kernel, roles);
    append(result, in_order({std::move(stmt)}, roles));
  }
  append(result, interleave(std::move(marks), kernel, roles));
  return result;
}

}  // namespace tlt
