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
        const Expr taken = both(reached, substitute(branch->condition, lets_));
        // A single thread has none to differ from.
        if (!names_one_thread(taken, kernel_, own)) visit(branch->then, taken, true);
        visit(branch->otherwise, reached, true);
        continue;
      }
      for (const Block* inner : blocks_of(stmt)) visit(*inner, reached, some_threads || is_own);
    }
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
  }

  const Kernel& kernel_;
  Substitution lets_;
};

/// Whether a statement needs the fragment to be divided among the threads.
bool is_divided(const std::string& name, const Kernel& kernel) {
  bool divided = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    divided |= ((stmt.as<Gemm>() || stmt.as<Reduce>()) && mentions(stmt, {name})) ||
               (stmt.as<Parallel>() && effects_of(stmt).writes.contains(name));
  });
  return divided;
}

/// Whether a copy of the whole block's takes the fragment.
bool is_copied(const std::string& name, const Kernel& kernel, const Names& own) {
  bool copied = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    copied |= stmt.as<Copy>() && mentions(stmt, {name}) && !mentions(stmt, own);
  });
  return copied;
}

Names own_fragments(const Kernel& kernel) {
  const OwnStores stores(kernel);
  Names own = stores.by_branch;
  std::erase_if(own, [&](const std::string& name) {
    return count_writers(kernel.body, name) < 2 || is_divided(name, kernel) ||
           is_copied(name, kernel, stores.own);
  });
  for (const auto& [name, location] : stores.by_value) {
    require(!is_divided(name, kernel), location,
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
