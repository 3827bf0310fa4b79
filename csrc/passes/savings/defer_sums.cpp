#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/dataflow.h"
#include "passes/savings/passes.h"
#include "passes/savings/warp_vote.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// Whether `value` is linear in the partial sums, so that it commutes with adding them up.
bool is_linear(const Expr& value, const Names& shares) {
  if (value->op == Op::Load) return shares.contains(value->name);
  if (value->op != Op::Add && value->op != Op::Multiply) return value == real(0);
  const Expr& a = value.operand(0);
  const Expr& b = value.operand(1);
  if (value->op == Op::Add) return is_linear(a, shares) && is_linear(b, shares);
  return (is_linear(a, shares) && !mentions(b, shares)) ||
         (is_linear(b, shares) && !mentions(a, shares));
}

/// The fragments that the sum's result flows into.
Names shares_of(const Reduce& sum, const Block& body) {
  Names shares{sum.result.buffer};
  for (size_t before = 0; before != shares.size();) {
    before = shares.size();
    for (const Store* store : find_all<Store>(body)) {
      if (mentions(store->value, shares)) shares.insert(store->buffer);
    }
  }
  return shares;
}

bool stays_linear(const Reduce& sum, const Block& body, const Names& shares) {
  bool linear = true;
  walk(body, [&](const Stmt& stmt) {
    const Effects effects = own_effects(stmt);
    if (stmt.as<Reduce>() == &sum || !effects.conflicts_with({{}, shares})) return;
    const auto* store = stmt.as<Store>();
    linear = linear && store != nullptr && shares.contains(store->buffer) &&
             is_linear(store->value, shares);
  });
  return linear;
}

/// Whether the last statement before `end` to touch a fragment clears it.
bool starts_at_zero(const std::string& fragment, const Block& block, size_t end) {
  while (end > 0 && !effects_of(block[end - 1]).touches(fragment)) --end;
  const Store* store = end > 0 ? sole_store(block[end - 1]) : nullptr;
  return store != nullptr && store->buffer == fragment && store->value == real(0);
}

/// Whether each iteration overwrites a fragment before it reads it, and nothing else uses it.
bool is_temporary(const std::string& fragment, const Reduce& sum, const Block& body,
                  const Kernel& kernel) {
  const auto first = std::ranges::find_if(
      body, [&](const Stmt& stmt) { return effects_of(stmt).touches(fragment); });
  return first->as<Reduce>() == &sum && !sum.accumulate &&
         count_uses(body, fragment) == count_uses(kernel.body, fragment);
}

struct Deferral {
  Block before;  ///< The loop.
  Block after;
};

/// Defers one sum of the loop at `block[position]`. Returns why not, if it is a running sum.
std::string defer(Reduce& sum, const Block& block, size_t position, Kernel& kernel, Deferral& all) {
  const Block& body = block[position].as<For>()->body;
  const Names shares = shares_of(sum, body);
  if (!is_float(kernel.dtype(sum.source))) return "";
  if (!stays_linear(sum, body, shares))
    return sum.accumulate ? "the loop does more with it than scale it and add to it" : "";
  int64_t threads = 1;
  for (const Digit& digit : kernel.buffer(sum.source.buffer).layout->digits(sum.dimension))
    threads *= digit.axis == Axis::Register ? 1 : digit.extent;
  Block starts;
  Block totals;
  for (const std::string& name : shares) {
    const Buffer& share = kernel.buffer(name);
    const Buffer& result = kernel.buffer(sum.result.buffer);
    if (share.space != Space::Fragment || share.dtype() != DType::Float32 ||
        share.layout != result.layout)
      return cat("`", name, "` is not a float32 fragment of its layout");
    if (is_temporary(name, sum, body, kernel)) continue;
    if (!starts_at_zero(name, block, position)) {
      if (!is_power_of_two(threads)) return cat("its threads cannot share `", name, "` exactly");
      starts.push_back(for_each_element(share, kernel, [&](const Exprs& at) {
        return Store{name, at,
                     load(name, share.dtype(), at) * real(1 / static_cast<double>(threads))};
      }));
    }
    totals.push_back({Reduce{Reduce::Kind::Sum, sum.source, share.whole(), sum.dimension, false,
                             Reduce::Scope::Across, sum.scratch}});
  }
  if (totals.empty()) return "";
  sum.scope = Reduce::Scope::Within;
  sum.scratch.clear();
  append(all.before, std::move(starts));
  append(all.after, std::move(totals));
  return "";
}

void defer_in(Block& block, Kernel& kernel, Context& context) {
  for (size_t position = 0; position < block.size(); ++position) {
    for (Block* inner : blocks_of(block[position])) defer_in(*inner, kernel, context);
    auto* loop = block[position].as<For>();
    if (loop == nullptr) continue;
    Deferral all;
    for (Stmt& stmt : loop->body) {
      auto* sum = stmt.as<Reduce>();
      if (sum == nullptr || sum->kind != Reduce::Kind::Sum || sum->scope != Reduce::Scope::Whole)
        continue;
      const std::string why_not = defer(*sum, block, position, kernel, all);
      const std::string sums = cat("their sums of `", sum->source.buffer, "` after the loop");
      if (sum->scope == Reduce::Scope::Within)
        context.note(stmt.location, "threads combine ", sums);
      if (!why_not.empty())
        context.note(stmt.location, "declined to let threads combine ", sums, ": ", why_not);
    }
    const auto at = block.insert(block.begin() + static_cast<ptrdiff_t>(position) + 1,
                                 all.after.begin(), all.after.end());
    block.insert(at - 1, all.before.begin(), all.before.end());
    position += all.before.size();
  }
}

}  // namespace

void defer_sums(Kernel& kernel, Context& context) { defer_in(kernel.body, kernel, context); }

}  // namespace tlt
