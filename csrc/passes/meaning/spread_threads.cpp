#include <algorithm>
#include <utility>

#include "analysis/divergence.h"
#include "analysis/effects.h"
#include "ir/printer.h"
#include "passes/meaning/own_values.h"
#include "passes/meaning/passes.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

class Spreader {
 public:
  Spreader(Kernel& kernel, const Target& target)
      : kernel_(kernel), target_(target), divergent_(divergent_names(kernel)) {}

  void run() {
    if (divergent_.empty()) return;
    if (!kernel_.thread.empty()) refuse_ambiguous_atomics(kernel_.body);
    spread(kernel_.body);
    for (Buffer& buffer : kernel_.buffers) {
      if (is_array(buffer.name)) buffer.sizes.insert(buffer.sizes.begin(), kernel_.threads);
    }
    kernel_.thread.clear();
  }

 private:
  /// On a CPU, a per-thread variable becomes an array with an element for each thread.
  [[nodiscard]] bool is_array(const std::string& name) const {
    return target_.platform == Platform::Cpu && divergent_.contains(name);
  }

  void spread(Block& block) {
    Substitution kept;
    Block result;
    for (Stmt& original : block) {
      Stmt stmt = substitute(Block{std::move(original)}, kept).front();
      if (!diverges(stmt, divergent_) && !is_all_private(stmt)) {
        for (Block* inner : blocks_of(stmt)) spread(*inner);
        result.push_back(std::move(stmt));
        continue;
      }
      if (const auto* let = stmt.as<Let>()) {
        if (is_arithmetic(let->value) && is_short(let->value)) {  // It keeps its range and divisor.
          kept[let->name] = let->value;
          continue;
        }
        const Cell own(kernel_, let->name + "_own", let->value->type);
        divergent_.insert(own.name());
        kept[let->name] = own.get();
        stmt = own.set(let->value, stmt.location);
      }
      const Location location = stmt.location;
      result.emplace_back(in_each_thread(std::move(stmt))).location = location;
    }
    block = std::move(result);
  }

  /// Whether a loop or a branch holds only single threads' work, with nothing for them to exchange.
  [[nodiscard]] bool is_all_private(const Stmt& stmt) const {
    if (stmt.as<Let>() != nullptr || !mentions(stmt, divergent_)) return false;
    bool all = true;
    walk(stmt, [&](const Stmt& inner) {
      const bool has_effect = inner.as<Store>() != nullptr || inner.as<Print>() != nullptr;
      all = all && is_scalar(inner) && (!has_effect || diverges(inner, divergent_));
    });
    const Effects effects = with_aliases(effects_of(stmt), kernel_);
    return all && std::ranges::none_of(effects.writes, [&](const std::string& name) {
             return effects.reads.contains(name) && kernel_.buffer(name).space != Space::Local;
           });
  }

  /// Outside parallel loops, an atomic add that is the same in all threads runs once. Where code
  /// for single threads then uses what it found, its author may have meant one for each.
  void refuse_ambiguous_atomics(const Block& block) {
    for (const Stmt& stmt : block) {
      if (diverges(stmt, divergent_)) {
        require(
            !mentions(stmt, found_), stmt.location,
            "a single thread uses what an atomic add found, but that add names no thread, so it "
            "runs once for the block. For one in each thread, put it in a T.Parallel loop. For "
            "one in all, pass its result through a shared tile.");
        continue;
      }
      if (stmt.as<Parallel>() != nullptr) continue;
      const auto* store = stmt.as<Store>();
      if (store != nullptr && !store->previous.empty()) found_.insert(store->previous);
      if (const auto* let = stmt.as<Let>(); let != nullptr && mentions(stmt, found_))
        found_.insert(let->name);
      for (const Block* inner : blocks_of(stmt)) refuse_ambiguous_atomics(*inner);
    }
  }

  Stmt in_each_thread(Stmt stmt) {
    const Index thread{kernel_.fresh_name("t"), kernel_.threads};
    if (is_divided(stmt, kernel_, divergent_)) write_out(kernel_, stmt, Spread::Parallel);
    if (auto* loop = stmt.as<Parallel>())
      stmt.node = share_of(kernel_, std::move(*loop), thread.variable(), kernel_.thread_count());

    Block body{std::move(stmt)};
    update(body, [&](Stmt& inner) {
      write_out(kernel_, inner, Spread::Serial);
      if (auto* loop = inner.as<Parallel>()) inner.node = share_of(kernel_, std::move(*loop), 0, 1);
      require(is_scalar(inner), inner.location, "`", headline(kernel_, inner),
              "` needs the whole block, but depends on a single thread's values. Move it out of "
              "that branch or loop, "
              "or compute its operands without the thread's index.");
    });
    body = substitute(std::move(body), {{kernel_.thread, thread.variable()}});
    index_arrays(body, thread.variable());

    Parallel loop{{thread}, std::move(body)};
    if (target_.platform != Platform::Cpu) {
      loop.layout = Layout({{{Axis::Lane, target_.lanes, 1},
                             {Axis::Warp, ceil_div(kernel_.thread_count(), target_.lanes), 1}}});
    }
    return {std::move(loop)};
  }

  void index_arrays(Block& body, const Expr& thread) {
    rewrite_exprs(body, [&](const Expr& expr) {
      if (expr->op != Op::Load || !is_array(expr->name)) return expr;
      Exprs indices = expr->operands;
      indices.insert(indices.begin(), thread);
      return load(expr->name, expr->type, std::move(indices));
    });
    rewrite(body, [&](Stmt stmt) -> Block {
      auto* store = stmt.as<Store>();
      if (store != nullptr && is_array(store->buffer))
        store->indices.insert(store->indices.begin(), thread);
      if (store == nullptr || store->previous.empty() || !is_array(store->previous))
        return {std::move(stmt)};
      const Buffer& found =
          kernel_.add_buffer("found", Space::Local, kernel_.buffer(store->previous).dtype(), {1});
      const Store keep{std::exchange(store->previous, found.name),
                       {thread, 0},
                       load(found.name, found.dtype(), {0})};
      return {std::move(stmt), {keep}};
    });
  }

  Kernel& kernel_;
  const Target& target_;
  Names divergent_;
  Names found_;  ///< The results of the block's own atomic adds, and the lets that follow them.
};

}  // namespace

void spread_threads(Kernel& kernel, Context& context) { Spreader(kernel, context.target).run(); }

}  // namespace tlt
