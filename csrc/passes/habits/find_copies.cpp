#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "analysis/effects.h"
#include "ir/gathers.h"
#include "ir/merges.h"
#include "ir/visit.h"
#include "passes/forms/find_gathers.h"
#include "passes/habits/boxes.h"
#include "passes/habits/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int64_t kMostNewBytes = 512;  ///< That one loop's new fragments take in a thread.

bool spans(const Box& box, const Parallel& loop) {
  return product(box.region.shape()) == product(loop.shape());
}

/// A copy cannot return what it found, and its one atomic is an addition to a tensor.
bool suits_a_copy(const Store& store, const Kernel& kernel) {
  return store.previous.empty() && !merge_of(store.value) &&
         (!store.atomic || kernel.buffer(store.buffer).space == Space::Global);
}

/// `regularize` may yet join such a loop with another, or widen it.
bool is_irregular(const Parallel& loop, const Kernel& kernel) {
  return std::ranges::any_of(fragment_uses(loop, kernel),
                             [](const auto& each) { return !each.second.dimensions; });
}

/// Redirects a loop's accesses to fragments, with copies before and after it.
class Lifter {
 public:
  Lifter(Stmt stmt, Kernel& kernel)
      : stmt_(std::move(stmt)), loop_(*stmt_.as<Parallel>()), kernel_(kernel) {}

  Block run() {
    const Names written = with_aliases(effects_of(loop_.body), kernel_).writes;
    Block unguarded = loop_.body;
    std::erase_if(unguarded, [](const Stmt& stmt) { return !blocks_of(stmt).empty(); });
    for (const ElementAccess& access : element_accesses(unguarded)) {
      if (kernel_.buffer(access.buffer).space > Space::Shared || count_of(access) == 0) continue;
      const std::optional<Box> box = box_of(access, loop_, kernel_);
      if (box && is_worth_holding(*box) &&
          (access.is_store ? may_store_later(access, *box) : !written.contains(access.buffer)))
        lift(access, *box);
    }
    return joined({before_, {stmt_}, after_});
  }

 private:
  /// Gemms of several warpgroups have no registers to spare for a row that is in shared memory.
  [[nodiscard]] bool is_worth_holding(const Box& box) const {
    constexpr int kWarpgroup = 128;
    return spans(box, loop_) || kernel_.space(box.region) == Space::Global ||
           kernel_.thread_count() <= kWarpgroup || find_all<Gemm>(kernel_.body).empty();
  }

  /// The loop's accesses to that element.
  [[nodiscard]] int64_t count_of(const ElementAccess& access) const {
    return std::ranges::count_if(element_accesses(loop_.body), [&](const ElementAccess& each) {
      return each.buffer == access.buffer && each.indices == access.indices;
    });
  }

  [[nodiscard]] bool may_store_later(const ElementAccess& access, const Box& box) const {
    const int64_t count =
        std::ranges::count(element_accesses(loop_.body), access.buffer, &ElementAccess::buffer);
    const auto fits = [&](const Store* store) {
      return store->buffer != access.buffer ||
             (suits_a_copy(*store, kernel_) && (!store->atomic || count == 1));
    };
    // Outside a tensor a store does nothing, so a load that follows it must still give zero.
    const auto last = std::ranges::find_if(loop_.body, [&](const Stmt& stmt) {
      return effects_of(stmt).writes.contains(access.buffer);
    });
    const bool reads_back = count_readers(Block(last + 1, loop_.body.end()), access.buffer) > 0;
    return spans(box, loop_) && !reads_back && count == count_of(access) &&
           kernel_.buffer(access.buffer).memory == 0 &&
           std::ranges::all_of(find_all<Store>(loop_.body), fits);
  }

  void lift(const ElementAccess& access, const Box& box) {
    const int64_t bytes = ceil_div(product(box.region.shape()), kernel_.thread_count()) *
                          size_in_bytes(kernel_.dtype(box.region));
    if (bytes_ + bytes > kMostNewBytes) return;
    bytes_ += bytes;
    const Region held = kernel_.add_buffer_like(box.region, "_box", Space::Fragment).whole();
    bool is_read = false;
    bool is_added = false;
    rewrite_exprs(loop_.body, [&](const Expr& expr) {
      if (expr->op != Op::Load || expr->name != access.buffer || expr->operands != access.indices)
        return expr;
      is_read = true;
      return load(held.buffer, expr->type, box.within);
    });
    update(loop_.body, [&](Stmt& stmt) {
      auto* store = stmt.as<Store>();
      if (store == nullptr || store->buffer != access.buffer) return;
      is_added = store->atomic;
      *store = {held.buffer, box.within, store->value};
    });
    if (is_read) before_.push_back({Copy{box.region, held}});
    if (access.is_store) after_.push_back({Copy{held, box.region, is_added}});
  }

  Stmt stmt_;
  Parallel& loop_;
  Kernel& kernel_;
  Block before_;
  Block after_;
  int64_t bytes_ = 0;
};

/// A view of a tensor in another shape divides its indices, and may then look like a gather.
void straighten_gathers(Kernel& kernel) {
  Substitution zeros;
  for (const Index& index : kernel.grid) {
    if (index.extent.is(1)) zeros[index.name] = zero(index.variable()->type);
  }
  kernel.body = substitute(std::move(kernel.body), zeros);
  update(kernel.body, [](Stmt& stmt) {
    for (Region* region : regions_of(stmt)) {
      if (!is_gathered(*region)) continue;
      for (Range& range : region->ranges)
        range.start = unwrapped(range.start, tile_row(), region->shape()[0]);
    }
  });
}

}  // namespace

std::optional<Copy> as_one_copy(const Stmt& stmt, const Kernel& kernel) {
  const Store* store = sole_store(stmt);
  if (store == nullptr || !suits_a_copy(*store, kernel)) return std::nullopt;
  const Expr element = copied_value(*store, kernel);
  if (element->op != Op::Load) return std::nullopt;
  const Buffer& from = kernel.buffer(element->name);
  const Buffer& to = kernel.buffer(store->buffer);
  const Parallel& loop = *stmt.as<Parallel>();
  const std::optional<Box> source = box_of({from.name, element->operands}, loop, kernel);
  const std::optional<Box> target = box_of({to.name, store->indices}, loop, kernel);
  const auto is_plain = [](const Buffer& buffer, const Box& box) {
    return buffer.space <= Space::Shared ||
           (buffer.space == Space::Fragment && box.region == buffer.whole());
  };
  if (!source || !target || source->within != target->within || !spans(*target, loop) ||
      !is_plain(from, *source) || !is_plain(to, *target) || may_overlap(from, to) ||
      std::min(from.space, to.space) > Space::Shared)
    return std::nullopt;
  return Copy{source->region, target->region, store->atomic};
}

void find_copies(Kernel& kernel, Context& context) {
  straighten_gathers(kernel);
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) -> Block {
    bool is_opaque = stmt.as<Parallel>()->layout || contains<Print>(stmt);
    walk_exprs(stmt, [&](const Expr& expr) { is_opaque |= expr->op == Op::Address; });
    if (is_opaque) return {std::move(stmt)};
    const std::optional<Copy> copy = as_one_copy(stmt, kernel);
    if (!copy && is_irregular(*stmt.as<Parallel>(), kernel)) return {std::move(stmt)};
    if (!copy) return Lifter(std::move(stmt), kernel).run();
    context.note(stmt.location, "this loop is a copy into `", copy->target.buffer, "`");
    return {{*copy}};
  });
}

}  // namespace tlt
