#include <utility>

#include "analysis/accesses.h"
#include "passes/savings/passes.h"
#include "passes/savings/warp_vote.h"

namespace tlt {
namespace {

/// The test pays when each factor scales at least this many registers.
constexpr int64_t kLeastRatio = 8;

/// The one store of a parallel loop, which may stand under a condition. Otherwise null.
const Store* store_of(const Stmt& stmt) {
  const auto* loop = stmt.as<Parallel>();
  const If* branch = loop != nullptr && loop->body.size() == 1 ? loop->body[0].as<If>() : nullptr;
  if (branch == nullptr) return sole_store(stmt);
  return branch->then.size() == 1 && branch->otherwise.empty() ? branch->then[0].as<Store>()
                                                               : nullptr;
}

/// The buffer by which a store scales or shifts a larger fragment, or null.
const Buffer* factor_of(const Store& store, const Kernel& kernel) {
  const Op op = store.value->op;
  if (op != Op::Multiply && op != Op::Subtract) return nullptr;
  const Buffer& scaled = kernel.buffer(store.buffer);
  const Expr before = load(scaled.name, scaled.dtype(), store.indices);
  for (int side = 0; side < (op == Op::Multiply ? 2 : 1); ++side) {
    const Expr& other = store.value.operand(1 - side);
    if (store.value.operand(side) != before || other->op != Op::Load) continue;
    const Buffer& factor = kernel.buffer(other->name);
    if (scaled.space == Space::Fragment && factor.name != scaled.name &&
        (factor.space != Space::Fragment || factor.elements() < scaled.elements()))
      return &factor;
  }
  return nullptr;
}

/// `a * c - b * c` as `(a - b) * c`, for a common factor `c`.
Expr factored(const Expr& expr) {
  if (expr->op != Op::Subtract) return expr;
  const Expr& left = expr.operand(0);
  const Expr& right = expr.operand(1);
  const bool shares =
      left->op == Op::Multiply && right->op == Op::Multiply && left.operand(1) == right.operand(1);
  return shares ? (left.operand(0) - right.operand(0)) * left.operand(1) : expr;
}

/// A fragment, and the value at which it changes nothing. The fragment is null if there is none.
using Identity = std::pair<const Buffer*, int>;

Identity identity_of(const Stmt& stmt, const Kernel& kernel, Context& context) {
  const Store* store = store_of(stmt);
  const Buffer* factor = store != nullptr ? factor_of(*store, kernel) : nullptr;
  if (factor == nullptr) return {};
  const int neutral = store->value->op == Op::Multiply ? 1 : 0;
  const int64_t elements = kernel.buffer(store->buffer).layout->size(Axis::Register);
  if (factor->space != Space::Fragment ||
      elements < kLeastRatio * factor->layout->size(Axis::Register)) {
    if (neutral == 1 && factor->space != Space::Global) {
      context.note(stmt.location, "declined to skip this while `", factor->name, "` is 1: ",
                   factor->space == Space::Fragment ? "the test would cost as much"
                                                    : "it is not a fragment");
    }
    return {};
  }
  context.note(stmt.location, "skipped while `", factor->name, "` is ", neutral);
  return Identity{factor, neutral};
}

/// Neighbours with one factor share a test.
void guard(Block& block, Names& factors, Kernel& kernel, Context& context) {
  Block result;
  Identity previous;
  for (Stmt& stmt : block) {
    const Identity identity = identity_of(stmt, kernel, context);
    for (Block* inner : blocks_of(stmt)) guard(*inner, factors, kernel, context);
    if (identity.first != nullptr && identity != previous) {
      const Buffer& factor = *identity.first;
      factors.insert(factor.name);
      const auto differs = [&](const Exprs& at) {
        return apply(Op::NotEqual, {load(factor.name, factor.dtype(), at), identity.second});
      };
      for (Stmt& test : if_any_in_warp(factor, differs, {}, kernel))
        result.push_back({std::move(test.node), stmt.location});
    }
    (identity.first != nullptr ? result.back().as<If>()->then : result).push_back(std::move(stmt));
    previous = identity;
  }
  block = std::move(result);
}

}  // namespace

void skip_identities(Kernel& kernel, Context& context) {
  Names factors;
  for (Stmt& outer : kernel.body) {
    if (!contains<For>(outer)) continue;
    for (Block* block : blocks_of(outer)) guard(*block, factors, kernel, context);
  }
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* store = stmt.as<Store>(); store != nullptr && factors.contains(store->buffer))
      store->value = rewrite(store->value, factored);
  });
}

}  // namespace tlt
