#include <algorithm>

#include "analysis/dataflow.h"
#include "analysis/divergence.h"
#include "passes/meaning/own_values.h"
#include "passes/meaning/passes.h"
#include "support/error.h"

namespace tlt {
namespace {

/// The stores to fragments at which threads name one element, but may bring different values.
class OwnStores {
 public:
  explicit OwnStores(const Kernel& kernel) : own(divergent_names(kernel)), kernel_(kernel) {
    visit(kernel.body, boolean(true), false);
  }

  Names own;  ///< What may differ between threads.
  std::map<std::string, Location> by_value;
  Names by_branch;
  Names by_all;  ///< Those of `by_value` that every thread stores to.

 private:
  /// Only threads for which `reached` holds get to the block.
  void visit(const Block& block, const Expr& reached, bool some_threads) {
    for (const Stmt& stmt : block) {
      if (stmt.as<Parallel>() != nullptr) continue;
      const bool is_own = operands_mention(stmt, own);
      if (const auto* let = stmt.as<Let>(); let != nullptr && is_own) note(*let);
      if (const auto* loop = stmt.as<For>(); loop != nullptr && is_own) own.insert(loop->name);
      if (const auto* store = stmt.as<Store>()) note(*store, stmt.location, is_own, some_threads);
      if (const auto* branch = stmt.as<If>(); branch != nullptr && is_own) {
        const Expr condition = substitute(branch->condition, lets_);
        visit_side(branch->then, both(reached, condition));
        visit_side(branch->otherwise, both(reached, negation(condition)));
        continue;
      }
      for (const Block* inner : blocks_of(stmt)) visit(*inner, reached, some_threads || is_own);
    }
  }

  /// A single thread has none to differ from.
  void visit_side(const Block& block, const Expr& reached) {
    if (!names_one_thread(reached, kernel_, own)) visit(block, reached, true);
  }

  void note(const Let& let) {
    own.insert(let.name);
    const Expr value = substitute(let.value, lets_);
    if (is_of_thread(value, kernel_) && is_short(value)) lets_[let.name] = value;
  }

  void note(const Store& store, const Location& location, bool is_own, bool some_threads) {
    if (kernel_.buffer(store.buffer).space != Space::Fragment || store.atomic ||
        std::ranges::any_of(store.indices, [&](const Expr& at) { return mentions(at, own); }))
      return;
    if (some_threads) by_branch.insert(store.buffer);
    if (is_own) by_value.emplace(store.buffer, location);
    if (is_own && !some_threads) by_all.insert(store.buffer);
  }

  const Kernel& kernel_;
  Substitution lets_;
};

/// Whether a statement needs the fragment to be divided among the threads.
bool is_spread(const std::string& name, const Kernel& kernel) {
  bool divided = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    divided |= ((stmt.as<Gemm>() || stmt.as<Reduce>()) && mentions(stmt, {name})) ||
               (stmt.as<Parallel>() && effects_of(stmt).writes.contains(name));
  });
  return divided;
}

/// The effects of the copies that do not depend on the thread.
Effects common_copies(const Kernel& kernel, const Names& own) {
  Effects effects;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (stmt.as<Copy>() != nullptr && !mentions(stmt, own)) effects.include(own_effects(stmt));
  });
  return effects;
}

Names own_fragments(const Kernel& kernel) {
  const OwnStores stores(kernel);
  const Effects copies = common_copies(kernel, stores.own);
  Names own = stores.by_branch;
  std::erase_if(own, [&](const std::string& name) {
    return count_writers(kernel.body, name) < 2 || is_spread(name, kernel) || copies.touches(name);
  });
  for (const auto& [name, location] : stores.by_value) {
    // The block copies one value, so the branch must have chosen a thread to give it.
    if (copies.reads.contains(name) && !stores.by_all.contains(name)) continue;
    require(!is_spread(name, kernel), location,
            "each thread stores a value of its own to one element of `", name,
            "`, which tile operations divide among the threads. Keep those values in a "
            "T.alloc_local, or index by the thread.");
    own.insert(name);
  }
  return own;
}

}  // namespace

void localize_fragments(Kernel& kernel, Context& context) {
  if (kernel.thread.empty()) return;
  // Each new local may pass its threads' values on to other fragments.
  for (Names own = own_fragments(kernel); !own.empty(); own = own_fragments(kernel)) {
    for (const std::string& name : own) {
      Buffer& fragment = kernel.own_buffer(name);
      context.note(fragment.location, "each thread has its own `", name, "`");
      fragment.space = Space::Local;
    }
  }
}

}  // namespace tlt
