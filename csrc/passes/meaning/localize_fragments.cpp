#include <algorithm>

#include "analysis/dataflow.h"
#include "passes/meaning/passes.h"
#include "support/error.h"

namespace tlt {
namespace {

/// The stores to fragments at which threads name one element, but may bring different values.
class OwnStores {
 public:
  explicit OwnStores(const Kernel& kernel) : kernel_(kernel), own_{kernel.thread} {
    for (size_t before = 0; before != own_.size();) {
      before = own_.size();
      visit(kernel.body, false);
    }
  }

  std::map<std::string, Location> by_value;
  Names by_branch;

 private:
  void visit(const Block& block, bool some_threads) {
    for (const Stmt& stmt : block) {
      if (stmt.as<Parallel>() != nullptr) continue;
      const bool is_own = operands_mention(stmt, own_);
      if (const auto* let = stmt.as<Let>(); let != nullptr && is_own) own_.insert(let->name);
      if (const auto* loop = stmt.as<For>(); loop != nullptr && is_own) own_.insert(loop->name);
      if (const auto* store = stmt.as<Store>()) note(*store, stmt.location, is_own, some_threads);
      const auto* branch = stmt.as<If>();
      if (branch != nullptr && branch->condition->op == Op::Equal &&
          branch->condition.operand(0) == kernel_.thread_variable()) {
        visit(branch->otherwise, true);  // A single thread has none to differ from.
        continue;
      }
      for (const Block* inner : blocks_of(stmt)) visit(*inner, some_threads || is_own);
    }
  }

  void note(const Store& store, const Location& location, bool is_own, bool some_threads) {
    const Space space = kernel_.buffer(store.buffer).space;
    if (space == Space::Local && is_own) own_.insert(store.buffer);
    if (space != Space::Fragment || store.atomic ||
        std::ranges::any_of(store.indices, [&](const Expr& at) { return mentions(at, own_); }))
      return;
    if (some_threads) by_branch.insert(store.buffer);
    if (!is_own) return;
    own_.insert(store.buffer);
    by_value.emplace(store.buffer, location);
  }

  const Kernel& kernel_;
  Names own_;
};

/// Whether a statement needs the fragment to be divided among the threads.
bool is_divided(const std::string& name, const Kernel& kernel, bool by_copies) {
  bool divided = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    const bool is_whole = stmt.as<Gemm>() || stmt.as<Reduce>() || (by_copies && stmt.as<Copy>());
    divided |= (is_whole && mentions(stmt, {name})) ||
               (stmt.as<Parallel>() && effects_of(stmt).writes.contains(name));
  });
  return divided;
}

}  // namespace

void localize_fragments(Kernel& kernel, Context& context) {
  if (kernel.thread.empty()) return;
  const OwnStores stores(kernel);
  Names own = stores.by_branch;
  std::erase_if(own, [&](const std::string& name) {
    return count_writers(kernel.body, name) < 2 || is_divided(name, kernel, true);
  });
  for (const auto& [name, location] : stores.by_value) {
    require(!is_divided(name, kernel, false), location,
            "each thread stores a value of its own to one element of `", name,
            "`, which tile operations divide among the threads. Keep those values in a "
            "T.alloc_local, or index by the thread.");
    own.insert(name);
  }
  for (const std::string& name : own) {
    Buffer& fragment = kernel.own_buffer(name);
    context.note(fragment.location, "each thread has its own `", name, "`");
    fragment.space = Space::Local;
  }
}

}  // namespace tlt
