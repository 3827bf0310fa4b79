#include "lowering/vector_runs.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/bounds.h"
#include "analysis/effects.h"
#include "analysis/vectors.h"
#include "passes/meaning/own_values.h"

namespace tlt {
namespace {

constexpr int64_t kLongestRun = 32;

/// The loop's stores, with its lets written out. Empty if it holds anything else.
Block plain_stores(const For& loop) {
  Substitution lets;
  Block body;
  for (const Stmt& original : loop.body) {
    Stmt stmt = substitute(Block{original}, lets).front();
    const auto* let = stmt.as<Let>();
    if (let != nullptr && is_arithmetic(let->value) && is_short(let->value)) {
      lets[let->name] = let->value;
    } else if (let != nullptr || stmt.as<Store>() != nullptr) {
      body.push_back(std::move(stmt));
    } else {
      return {};
    }
  }
  return body;
}

class Runs {
 public:
  Runs(For loop, Threads& threads)
      : loop_(std::move(loop)),
        threads_(threads),
        kernel_(threads.kernel),
        effects_(with_aliases(effects_of(loop_.body), kernel_)),
        varying_(declared_names(loop_.body)) {
    varying_.insert(loop_.name);
    varying_.insert(effects_.writes.begin(), effects_.writes.end());
  }

  /// Empty if nothing can move as a vector.
  Block run(const Expr& may_store) {
    Block before;
    Block after;
    for (const ElementAccess& access : element_accesses(loop_.body)) {
      const Buffer& memory = kernel_.buffer(access.buffer);
      if (memory.space > Space::Shared || !may_move(access)) continue;
      Exprs first = access.indices;
      first.back() = first.back() - loop_.variable();
      const int64_t width = width_at(memory, first);
      if (width == 1) continue;
      const Buffer& held = threads_.add_registers(memory.name + "_run", memory.dtype(), length());
      if (!redirect(access, held)) continue;
      for (int64_t offset = 0; offset < length(); offset += width) {
        Exprs at = first;
        at.back() = at.back() + offset;
        append(access.is_store ? after : before,
               moved(memory, at, address(held.name, offset), width,
                     access.is_store ? may_store : Expr()));
      }
    }
    return before.empty() && after.empty() ? Block() : joined({before, {{loop_}}, after});
  }

 private:
  [[nodiscard]] int64_t length() const { return loop_.end->integer; }

  /// Whether a load may go before the loop, or a store after it.
  [[nodiscard]] bool may_move(const ElementAccess& access) const {
    const Buffer& memory = kernel_.buffer(access.buffer);
    if (access.is_store) {
      std::vector<const Store*> stores = find_all<Store>(loop_.body);
      std::erase_if(stores, [&](const Store* each) { return each->buffer != memory.name; });
      return stores.size() == 1 && !stores[0]->atomic && memory.memory == 0 &&
             !effects_.reads.contains(memory.name);
    }
    // A load that the program may skip could leave a shared tile, or divide by zero.
    bool is_conditional = false;
    for (const Stmt& stmt : loop_.body) {
      walk_exprs(stmt, [&](const Expr& part) {
        is_conditional |= part->op == Op::Select ||
                          (part->type == DType::Bool && part->op >= Op::And && part->op <= Op::Or);
      });
    }
    return !effects_.writes.contains(memory.name) &&
           (!is_conditional ||
            (memory.space == Space::Global && std::ranges::all_of(access.indices, is_arithmetic)));
  }

  [[nodiscard]] int64_t width_at(const Buffer& memory, const Exprs& first) const {
    Region run{memory.name, {}};
    for (const Expr& index : first) {
      if (mentions(index, varying_)) return 1;
      run.ranges.push_back({index});
    }
    run.ranges.back().extent = length();
    if (memory.space == Space::Shared) return shared_run(*memory.layout, memory.dtype(), run).width;
    // A vector must lie wholly inside its row, or wholly outside.
    return std::gcd(global_run(memory, run).width, memory.sizes.back()->facts.multiple);
  }

  /// Returns false if an earlier, equal access has already been redirected.
  bool redirect(const ElementAccess& access, const Buffer& held) {
    bool found = false;
    const auto matches = [&](const std::string& buffer, const Exprs& indices) {
      const bool is_it = buffer == access.buffer && indices == access.indices;
      found |= is_it;
      return is_it;
    };
    rewrite_exprs(loop_.body, [&](const Expr& expr) {
      return expr->op == Op::Load && matches(expr->name, expr->operands)
                 ? load(held.name, expr->type, {loop_.variable()})
                 : expr;
    });
    update(loop_.body, [&](Stmt& stmt) {
      if (auto* store = stmt.as<Store>();
          store != nullptr && matches(store->buffer, store->indices))
        *store = {held.name, {loop_.variable()}, store->value};
    });
    return found;
  }

  /// A load, unless `may_store` is given.
  static Block moved(const Buffer& memory, const Exprs& at, const Expr& registers, int64_t width,
                     const Expr& may_store) {
    if (memory.space == Space::Shared) {
      const Expr place = Threads::shared_address(memory, at);
      return may_store ? when(may_store, {evaluate("store_shared", {place, registers}, {width})})
                       : Block{evaluate("load_shared", {registers, place}, {width})};
    }
    const Expr place = address(memory.name, tensor_offset(memory, at));
    const Expr inside = in_range(memory, at);
    return {may_store
                ? evaluate("store_global", {place, registers, both(may_store, inside)}, {width})
                : evaluate("load_global", {registers, place, inside}, {width})};
  }

  For loop_;
  Threads& threads_;
  const Kernel& kernel_;
  Effects effects_;
  Names varying_;
};

}  // namespace

Block with_vector_runs(Block body, Threads& threads, const Expr& may_store) {
  replace_all<For>(body, [&](const Stmt& stmt) {
    For loop = *stmt.as<For>();
    if (loop.kind != For::Kind::Unrolled || loop.condition || !loop.start.is(0) ||
        loop.end.constant() < 2 || loop.end.constant() > kLongestRun)
      return Block{stmt};
    loop.body = plain_stores(loop);
    const Block vectors = Runs(std::move(loop), threads).run(may_store);
    return vectors.empty() ? Block{stmt} : vectors;
  });
  return body;
}

}  // namespace tlt
