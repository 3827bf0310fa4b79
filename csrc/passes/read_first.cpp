#include "passes/read_first.h"

#include <algorithm>
#include <utility>

#include "analysis/divergence.h"
#include "analysis/effects.h"
#include "support/error.h"

namespace tlt {
namespace {

/// Of a parallel loop whose loads are set aside. Each takes a register, or its place on the stack.
constexpr int64_t kMostIterations = int64_t{1} << 17;

bool ends_before(const Range& a, const Range& b) {
  return at_most(a.start + (a.extent ? a.extent : 1), b.start).is(1);
}

bool are_apart(const Region& a, const Region& b) {
  return !std::ranges::equal(a.ranges, b.ranges, [](const Range& x, const Range& y) {
    return !ends_before(x, y) && !ends_before(y, x);
  });
}

/// Moves a parallel loop's loads of some tensors to a loop of their own, which fills fragments.
class LoadHoister {
 public:
  LoadHoister(Kernel& kernel, const Parallel& loop, Names tensors)
      : kernel_(kernel), shape_(loop.shape()), tensors_(std::move(tensors)) {
    for (const Index& index : loop.indices) at_.push_back(index.variable());
  }

  /// Fills `early` with the loads, and the lets and branches around them. It stops, and returns
  /// false, at a serial loop or at a statement that reads what the iteration has written.
  bool hoist(Block& block, Block& early) {
    for (Stmt& stmt : block) {
      const Effects effects = with_aliases(own_effects(stmt), kernel_);
      if (stmt.as<For>() != nullptr || intersect(effects.reads, written_)) return false;
      for (Expr* root : exprs_of(stmt))
        *root = rewrite(*root, [&](const Expr& expr) { return saved(expr, early); });
      written_.insert(effects.writes.begin(), effects.writes.end());
      if (stmt.as<Let>() != nullptr) early.push_back(stmt);
      if (auto* branch = stmt.as<If>()) {
        If& twin = *early.emplace_back(Stmt{If{branch->condition}}).as<If>();
        const Names before = written_;
        const bool goes_on = hoist(branch->then, twin.then);
        Names by_first_side = std::exchange(written_, before);
        if (!hoist(branch->otherwise, twin.otherwise) || !goes_on) return false;
        written_.merge(by_first_side);
      }
    }
    return true;
  }

 private:
  Expr saved(const Expr& expr, Block& early) {
    if (expr->op != Op::Load || !tensors_.contains(expr->name)) return expr;
    const Buffer& fragment =
        kernel_.add_buffer(expr->name + "_before", Space::Fragment, expr->type, shape_);
    early.push_back({Store{fragment.name, at_, expr}});
    return load(fragment.name, expr->type, at_);
  }

  Kernel& kernel_;
  std::vector<int64_t> shape_;
  Names tensors_;
  Exprs at_;
  Names written_;
};

class Reader {
 public:
  Reader(Kernel& kernel, Context& context)
      : kernel_(kernel), context_(context), divergent_(divergent_names(kernel)) {}

  /// `is_private` says that single threads run the block, each for itself.
  void run(Block& block, bool is_private) {
    Block result;
    for (Stmt& stmt : block) {
      const bool is_parallel = stmt.as<Parallel>() != nullptr;
      const bool is_own = is_private || diverges(stmt, divergent_);
      Block before;
      if (stmt.as<For>() != nullptr || !regions_of(stmt).empty()) fix_operands(stmt, before);
      if (auto* copy = stmt.as<Copy>()) set_aside(stmt, copy->source, copy->target, is_own, before);
      if (auto* reduce = stmt.as<Reduce>())
        set_aside(stmt, reduce->source, reduce->result, is_own, before);
      if (is_parallel && !is_own) load_aliases(stmt, before);
      for (Block* inner : blocks_of(stmt)) run(*inner, is_own || is_parallel);
      for (Stmt& part : before) part.location = stmt.location;
      append(result, std::move(before));
      result.push_back(std::move(stmt));
    }
    block = std::move(result);
  }

 private:
  /// Names each of a statement's scalars that loads what the statement writes.
  void fix_operands(Stmt& stmt, Block& before) {
    const Names written = with_aliases(effects_of(stmt), kernel_).writes;
    const auto* loop = stmt.as<For>();
    for (Expr* expr : exprs_of(stmt)) {
      if ((loop != nullptr && expr == &loop->condition) || !intersect(names_in(*expr), written))
        continue;
      const Let let{kernel_.fresh_name("before"), *expr};
      before.push_back({let});
      *expr = let.variable();
    }
  }

  void set_aside(const Stmt& stmt, Region& source, const Region& target, bool is_private,
                 Block& before) {
    const Buffer& from = kernel_.buffer(source.buffer);
    const Buffer& to = kernel_.buffer(target.buffer);
    if (!may_overlap(from, to) || source.shape().empty()) return;
    if (are_same_view(from, to) && are_apart(source, target)) return;
    const Space space = is_private || from.space == Space::Local ? Space::Local
                        : from.space == Space::Fragment          ? Space::Shared
                                                                 : Space::Fragment;
    Buffer& aside = kernel_.add_buffer(from.name + "_before", space, from.dtype(), source.shape());
    aside.transient = space == Space::Shared;
    context_.note(stmt.location, "`", from.name, "` is read whole before `", to.name,
                  "` is written: the two regions may overlap");
    before.push_back({Copy{std::exchange(source, aside.whole()), aside.whole()}});
  }

  /// The tensors that a loop loads, where it stores to the same memory under another name and
  /// perhaps in another iteration.
  [[nodiscard]] Names endangered_by(const Stmt& loop) const {
    Names tensors;
    walk(loop, [&](const Stmt& stmt) {
      const auto* store = stmt.as<Store>();
      if (store == nullptr || kernel_.buffer(store->buffer).memory == 0) return;
      const Buffer& to = kernel_.buffer(store->buffer);
      walk_exprs(loop, [&](const Expr& expr) {
        if (expr->op != Op::Load || expr->name == to.name) return;
        const Buffer& from = kernel_.buffer(expr->name);
        if (may_overlap(from, to) && !(are_same_view(from, to) && expr->operands == store->indices))
          tensors.insert(from.name);
      });
    });
    return tensors;
  }

  void load_aliases(Stmt& stmt, Block& before) {
    const Names tensors = endangered_by(stmt);
    if (tensors.empty()) return;
    Parallel& loop = *stmt.as<Parallel>();
    int64_t iterations = 1;
    for (const int64_t extent : loop.shape()) iterations *= extent;
    require(iterations <= kMostIterations, stmt.location, "this loop overwrites `",
            *tensors.begin(), "` under another name, and its ", iterations,
            " iterations are too many to read first. Pass a clone of that tensor.");
    Parallel early{loop.indices};
    LoadHoister(kernel_, loop, tensors).hoist(loop.body, early.body);
    context_.note(stmt.location, "this loop loads ", join(tensors),
                  " before it stores: the tensors overlap");
    before.push_back({std::move(early)});
  }

  Kernel& kernel_;
  Context& context_;
  Names divergent_;
};

}  // namespace

void read_first(Kernel& kernel, Context& context) {
  Reader(kernel, context).run(kernel.body, false);
}

}  // namespace tlt
