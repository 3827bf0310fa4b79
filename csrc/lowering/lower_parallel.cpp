// Element-wise code: a parallel loop becomes an unrolled loop over the thread's registers.
#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "analysis/effects.h"
#include "analysis/unpacking.h"
#include "ir/linear.h"
#include "ir/merges.h"
#include "lowering/atomic_runs.h"
#include "lowering/lower.h"
#include "lowering/vector_runs.h"

namespace tlt {
namespace {

/// An element's address. Multiples of the swizzle's span are added after it, so that neighbouring
/// reads can share a register and differ in their instructions.
Expr with_plain_offset(const Buffer& tile, const Exprs& index) {
  const Swizzle& swizzle = tile.layout->swizzle();
  if (swizzle.phases == 1) return Threads::shared_address(tile, index);
  Linear low = Linear::of(position_on(Axis::Offset, *tile.layout, index));
  Expr high = low.constant / swizzle.span() * swizzle.span();
  low.constant %= swizzle.span();
  std::erase_if(low.terms, [&](const Linear::Term& term) {
    const bool is_whole = term.coefficient % swizzle.span() == 0;
    if (is_whole) high = high + term.atom * term.coefficient;
    return is_whole;
  });
  return address(tile.name, swizzled(low.expr(), swizzle) + high);
}

/// Lowers the loads and stores of one iteration, or of code outside any parallel loop.
class Elements {
 public:
  Elements(Threads& threads, Expr may_store)
      : threads_(threads), may_store_(std::move(may_store)) {}

  /// The register that this iteration uses, of each fragment.
  std::map<std::string, Expr> registers;

  [[nodiscard]] Expr lower(const Expr& value) const {
    return rewrite(value, [&](const Expr& expr) {
      if (expr->op != Op::Load) return expr;
      const Buffer& buffer = threads_.kernel.buffer(expr->name);
      const Exprs& index = expr->operands;
      if (buffer.space == Space::Global) {
        return call("read_global",
                    {address(buffer.name, tensor_offset(buffer, index)), in_range(buffer, index)},
                    {}, expr->type);
      }
      if (buffer.space == Space::Shared)
        return call("read_shared", {with_plain_offset(buffer, index)}, {}, expr->type);
      return load(buffer.name, expr->type, {register_of(buffer, index)});
    });
  }

  [[nodiscard]] Block lower(const Store& store) const {
    const Buffer& buffer = threads_.kernel.buffer(store.buffer);
    const std::optional<Merge> merge = merge_of(store.value);
    const Expr value = lower(merge ? store.value.operand(0) : store.value);
    Exprs index;
    for (const Expr& each : store.indices) index.push_back(lower(each));
    const auto access = [&](const std::string& space, Exprs arguments) -> Stmt {
      const std::string wrapper = (merge          ? "atomic_merge_"
                                   : store.atomic ? "atomic_add_"
                                                  : "write_") +
                                  space;
      std::vector<int64_t> how;
      if (merge) how.push_back(static_cast<int64_t>(*merge));
      if (store.previous.empty()) return evaluate(wrapper, std::move(arguments), how);
      return {Store{store.previous,
                    {0},
                    cast(call(wrapper, std::move(arguments), how, value->type),
                         threads_.kernel.buffer(store.previous).dtype())}};
    };
    if (buffer.space == Space::Global) {
      return {access("global", {address(buffer.name, tensor_offset(buffer, index)), value,
                                both(may_store_, in_range(buffer, index))})};
    }
    if (buffer.space == Space::Shared)
      return when(may_store_, {access("shared", {Threads::shared_address(buffer, index), value})});
    return {{Store{buffer.name, {register_of(buffer, index)}, value}}};
  }

  [[nodiscard]] Block lower(Block body) const {
    rewrite(body, [&](Stmt stmt) -> Block {
      if (const auto* store = stmt.as<Store>()) return lower(*store);
      for (Expr* expr : exprs_of(stmt)) *expr = lower(*expr);
      return when(stmt.as<Print>() != nullptr ? may_store_ : boolean(true), {stmt});
    });
    return body;
  }

 private:
  [[nodiscard]] Expr register_of(const Buffer& buffer, const Exprs& index) const {
    if (buffer.space == Space::Fragment) return registers.at(buffer.name);
    Expr flat = 0;
    for (int i = 0; i < buffer.rank(); ++i) flat = flat * buffer.sizes[i] + index[i];
    return flat;
  }

  Threads& threads_;
  Expr may_store_;
};

/// Turns `end <= lane + f(r)` into `end - lane <= f(r)`. Once the loop over `r` is unrolled, each
/// comparison then takes a literal, and none needs an addition of its own.
Expr with_literal_side(const Expr& comparison, const Expr& r) {
  if ((comparison->op != Op::Less && comparison->op != Op::LessEqual) || r->op != Op::Variable ||
      comparison.operand(1)->type != DType::Int32 || comparison.operand(0)->type != DType::Int32)
    return comparison;
  for (const int side : {1, 0}) {
    Linear literal = Linear::of(comparison.operand(side));
    Linear rest;
    std::erase_if(literal.terms, [&](const Linear::Term& term) {
      const bool moves = names_in(term.atom) != Names{r->name};
      if (moves) rest.terms.push_back(term);
      return moves;
    });
    if (literal.terms.empty()) continue;
    // The difference of two numbers that are not negative cannot overflow.
    const Expr& other = comparison.operand(1 - side);
    const Expr moved = rest.expr();
    if (other->facts.min < 0 || moved->facts.min < 0) break;
    Exprs sides{other - moved, literal.expr()};
    if (side == 0) std::swap(sides[0], sides[1]);
    return apply(comparison->op, std::move(sides));
  }
  return comparison;
}

class ParallelLowering {
 public:
  ParallelLowering(const Parallel& loop, Threads& threads)
      : loop_(loop),
        layout_(*loop.layout),
        threads_(threads),
        uses_(fragment_uses(loop, threads.kernel)) {}

  Block run() {
    const int64_t count = layout_.size(Axis::Register);
    if (const Store* store = plain_assignment()) {
      return assign_registers(
          threads_, threads_.kernel.buffer(store->buffer), 0, count,
          [&](const Expr& r) { return elements_at(r, boolean(true)).lower(store->value); });
    }
    if (std::optional<Block> pairs = in_pairs()) return *std::move(pairs);
    // Each replica of an iteration updates its own registers, but only the first writes memory.
    const bool writes_registers =
        std::ranges::any_of(effects_of(loop_.body).writes, [&](const std::string& name) {
          const Kernel& kernel = threads_.kernel;
          const Space space = kernel.buffer(name).space;
          return space == Space::Fragment ||
                 (space == Space::Local &&
                  count_readers(loop_.body, name) != count_readers(kernel.body, name));
        });
    const Expr first = threads_.is_first_replica(layout_);
    return when(writes_registers ? boolean(true) : first,
                threads_.unrolled("r", count, [&](const Expr& r) {
                  return iteration(r, writes_registers ? first : boolean(true));
                }));
  }

 private:
  /// The body, if it only sets a fragment that lies as the loop does, from other registers.
  [[nodiscard]] const Store* plain_assignment() const {
    const Store* store = loop_.body.size() == 1 ? loop_.body[0].as<Store>() : nullptr;
    if (store == nullptr || !uses_.contains(store->buffer) || !is_half(store->value->type))
      return nullptr;
    const Expr r = variable("r", DType::Int32, Facts::below(layout_.size(Axis::Register)));
    const Elements elements = elements_at(r, boolean(true));
    const Names used = names_in(elements.lower(store->value));
    const bool uses_index = std::ranges::any_of(
        loop_.indices, [&](const Index& index) { return used.contains(index.name); });
    return !uses_index && elements.registers.at(store->buffer) == r ? store : nullptr;
  }

  /// The same for a loop that unpacks 16-bit floats, which may use its indices and shared tiles.
  [[nodiscard]] std::optional<Block> in_pairs() const {
    const Expr value = unpacked_value(loop_, threads_.kernel, threads_.target);
    if (!value) return {};
    const Buffer& fragment = threads_.kernel.buffer(loop_.body.back().as<Store>()->buffer);
    const Expr any = variable("r", DType::Int32, Facts::below(layout_.size(Axis::Register)));
    if (elements_at(any, boolean(true)).registers.at(fragment.name) != any ||
        !Threads::is_inside(threads_.index_of(layout_, any).sum(), loop_.shape()).is(1))
      return {};
    return assign_pairs(fragment, [&](const Expr& r) {
      return elements_at(r, boolean(true)).lower(substitute(value, indices_at(r)));
    });
  }

  /// Substituted, not bound by a let, so that they simplify against the body's `//` and `%`.
  [[nodiscard]] Substitution indices_at(const Expr& r) const {
    const Exprs index = threads_.index_of(layout_, r).sum();
    Substitution values;
    for (size_t i = 0; i < index.size(); ++i) values[loop_.indices[i].name] = index[i];
    return values;
  }

  [[nodiscard]] Elements elements_at(const Expr& r, const Expr& may_store) const {
    Elements elements(threads_, may_store);
    const Exprs constant = threads_.index_of(layout_, r).constant;
    for (const auto& [name, use] : uses_) {
      const Layout& fragment = *threads_.kernel.buffer(name).layout;
      Exprs index;
      for (const int dimension : *use.dimensions)
        index.push_back(dimension < 0 ? 0 : constant[dimension]);
      const bool alike = use.spans_loop && fragment == layout_.select(*use.dimensions);
      elements.registers[name] = alike ? r : position_on(Axis::Register, fragment, index);
    }
    return elements;
  }

  Block iteration(const Expr& r, const Expr& may_store) {
    const Exprs index = threads_.index_of(layout_, r).sum();
    Block body = with_vector_runs(substitute(loop_.body, indices_at(r)), threads_, may_store);
    body = with_atomic_runs(std::move(body), threads_, may_store);
    Block block = elements_at(r, may_store).lower(body);
    rewrite_exprs(block, [&](const Expr& expr) { return with_literal_side(expr, r); });
    return when(Threads::is_inside(index, loop_.shape()), std::move(block));
  }

  const Parallel& loop_;
  const Layout& layout_;
  Threads& threads_;
  std::map<std::string, FragmentUse> uses_;
};

Elements uniform_elements(Threads& threads) { return {threads, threads.is_first_replica({})}; }

}  // namespace

Block lower_parallel(const Parallel& loop, Threads& threads) {
  return ParallelLowering(loop, threads).run();
}

Expr lower_uniform(const Expr& value, Threads& threads) {
  return uniform_elements(threads).lower(value);
}

Block lower_uniform(const Stmt& effect, Threads& threads) {
  return uniform_elements(threads).lower(Block{effect});
}

}  // namespace tlt
