#include <algorithm>
#include <utility>

#include "analysis/divergence.h"
#include "analysis/effects.h"
#include "ir/addressed.h"
#include "ir/printer.h"
#include "passes/meaning/own_values.h"
#include "passes/meaning/passes.h"
#include "support/error.h"

namespace tlt {
namespace {

/// The largest temporary copy. On a GPU each element takes a register, or a thread's stack.
constexpr int64_t kMostElements = int64_t{1} << 17;

/// Whether two regions are either the same or disjoint: they differ only in single indices.
bool are_in_step(const Region& a, const Region& b) {
  return std::ranges::equal(a.ranges, b.ranges, [](const Range& x, const Range& y) {
    return x == y || (!x.extent && !y.extent);
  });
}

/// Hoists the loads that another iteration could overwrite through an aliased tensor. They go to an
/// earlier loop, which saves them in fragments.
class LoadHoister {
 public:
  LoadHoister(Kernel& kernel, const Stmt& stmt)
      : kernel_(kernel),
        location_(stmt.location),
        loop_(*stmt.as<Parallel>()),
        unknown_(with_aliases(effects_of(stmt), kernel).writes),
        inner_(declared_names({stmt})) {
    for (const Store* store : find_all<Store>(stmt)) {
      // Addresses are rarely the same, and there the loop's iterations are taken at their word.
      const Buffer& target = kernel.buffer(store->buffer);
      if (target.memory > 0 && !is_addressed(target)) stores_.push_back(*store);
    }
  }

  Names hoisted;

  /// Fills `early` with the loads, and with the lets and branches around them that it can follow.
  /// Where it cannot follow a branch, `is_exact` is false, and it loads on both sides.
  void hoist(Block& block, Block& early, bool is_exact = true) {
    for (Stmt& stmt : block) {
      bool is_known = is_exact;
      for (Expr* root : exprs_of(stmt)) {
        *root = rewrite(*root, [&](const Expr& expr) { return saved(expr, early); });
        is_known = is_known && !mentions(*root, unknown_);
      }
      if (const auto* store = stmt.as<Store>()) passed_.push_back(*store);
      if (const auto* loop = stmt.as<For>()) unknown_.insert(loop->name);
      if (const auto* let = stmt.as<Let>()) {
        if (is_known) early.push_back(stmt);
        if (!is_known) unknown_.insert(let->name);
      }
      if (auto* branch = stmt.as<If>(); branch != nullptr && is_known) {
        If twin{branch->condition};
        hoist(branch->then, twin.then);
        hoist(branch->otherwise, twin.otherwise);
        early.push_back({std::move(twin)});
      } else {
        for (Block* inner : blocks_of(stmt)) hoist(*inner, early, false);
      }
    }
  }

 private:
  [[nodiscard]] bool is_same_element(const Expr& element, const Store& store) const {
    const auto is_fixed = [&](const Expr& index) { return is_stable(index, kernel_); };
    return are_same_view(kernel_.buffer(element->name), kernel_.buffer(store.buffer)) &&
           element->operands == store.indices && std::ranges::all_of(store.indices, is_fixed);
  }

  [[nodiscard]] bool may_overwrite(const Store& store, const Expr& element) const {
    const Buffer& from = kernel_.buffer(element->name);
    const Buffer& to = kernel_.buffer(store.buffer);
    if (from.name == to.name || !may_overlap(from, to) || is_same_element(element, store))
      return false;
    // An index that is the same in all iterations may tell the two apart.
    const auto may_meet = [&](const Expr& a, const Expr& b) {
      return mentions(a, inner_) || !is_stable(a, kernel_) || !equal(a, b).is(0);
    };
    return !are_same_view(from, to) ||
           std::ranges::equal(element->operands, store.indices, may_meet);
  }

  Expr saved(const Expr& expr, Block& early) {
    if (expr->op != Op::Load) return expr;
    const auto endangers = [&](const Store& store) { return may_overwrite(store, expr); };
    const auto is_read_back = [&](const Store& store) { return is_same_element(expr, store); };
    if (std::ranges::none_of(stores_, endangers) || std::ranges::any_of(passed_, is_read_back))
      return expr;
    Exprs at;
    for (const Index& index : loop_.indices) at.push_back(index.variable());
    const Buffer& fragment =
        kernel_.add_buffer(expr->name + "_before", Space::Fragment, expr->type, loop_.shape());
    const auto is_known = [&](const Expr& index) { return !mentions(index, unknown_); };
    require(fragment.elements() <= kMostElements && std::ranges::all_of(expr->operands, is_known),
            location_, "this loop may overwrite `", expr,
            "` under another name before it reads it. ",
            "Pass tensors that do not overlap, such as a clone of `", expr->name, "`.");
    hoisted.insert(expr->name);
    early.push_back({Store{fragment.name, at, expr}});
    return load(fragment.name, expr->type, at);
  }

  Kernel& kernel_;
  Location location_;
  const Parallel& loop_;
  Names unknown_;  ///< What has no value before the loop has run.
  Names inner_;
  std::vector<Store> stores_;  ///< To tensors that overlap others.
  std::vector<Store> passed_;  ///< Those that come before the statement at hand.
};

class Reader {
 public:
  Reader(Kernel& kernel, Context& context)
      : kernel_(kernel),
        context_(context),
        divergent_(divergent_names(kernel)),
        has_aliases_(std::ranges::any_of(kernel.signature->tensors, &Buffer::memory)) {}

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
      if (is_parallel && !is_own && has_aliases_) load_aliases(stmt, before);
      for (Block* inner : blocks_of(stmt)) run(*inner, is_own || is_parallel);
      for (Stmt& part : before) part.location = stmt.location;
      append(result, std::move(before));
      result.push_back(std::move(stmt));
    }
    block = std::move(result);
  }

 private:
  /// Evaluates an index, a bound or a value first, in a let, if the statement writes what it loads.
  void fix_operands(Stmt& stmt, Block& before) {
    const Names written = with_aliases(effects_of(stmt), kernel_).writes;
    const auto* loop = stmt.as<For>();
    for (Expr* expr : exprs_of(stmt)) {
      if ((loop != nullptr && expr == &loop->condition) || !mentions(*expr, written)) continue;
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
    // A GPU's copy onto itself goes by elements, and is safe. A CPU may clear the target first.
    const bool is_gpu = context_.target.platform != Platform::Cpu;
    if (is_gpu && stmt.as<Copy>() != nullptr && are_same_view(from, to) &&
        are_in_step(source, target))
      return;
    const Space space = is_private || from.space == Space::Local ? Space::Local
                        : from.space == Space::Fragment          ? Space::Shared
                                                                 : Space::Fragment;
    Buffer& aside = kernel_.add_buffer_like(source, "_before", space);
    require(!is_gpu || aside.elements() <= kMostElements / (space == Space::Local ? 64 : 1),
            stmt.location, "`", from.name, "` may overlap `", to.name, "`, and its ",
            aside.elements(),
            " elements are too many to read first. Copy smaller pieces, in an order that is safe.");
    aside.transient = space == Space::Shared;
    context_.note(stmt.location, "`", from.name, "` is read whole before `", to.name,
                  "` is written: the two regions may overlap");
    before.push_back({Copy{std::exchange(source, aside.whole()), aside.whole()}});
  }

  void load_aliases(Stmt& stmt, Block& before) {
    Parallel& loop = *stmt.as<Parallel>();
    Parallel early{loop.indices};
    LoadHoister hoister(kernel_, stmt);
    hoister.hoist(loop.body, early.body);
    if (hoister.hoisted.empty()) return;
    context_.note(stmt.location, "this loop loads ", join(hoister.hoisted),
                  " before it stores: the tensors overlap");
    before.push_back({std::move(early)});
  }

  Kernel& kernel_;
  Context& context_;
  Names divergent_;
  bool has_aliases_;
};

}  // namespace

void read_first(Kernel& kernel, Context& context) {
  Reader(kernel, context).run(kernel.body, false);
}

}  // namespace tlt
