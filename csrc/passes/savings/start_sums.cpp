#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

bool is_zero(const Expr& value) { return value.is(0) || value == real(0); }
bool is_infinite(const Expr& value) { return value->op == Op::Real && std::isinf(value->real); }

/// What is left of `start`, which initialises `sum`, once the gemm clears it. Absent if it cannot.
std::optional<Block> remainder_of(Stmt start, const Buffer& sum, const Kernel& kernel) {
  if (const auto* fill = start.as<Fill>(); fill != nullptr)
    return fill->target == sum.whole() && is_zero(fill->value) ? Block{} : std::optional<Block>();

  auto* loop = start.as<Parallel>();
  Store* store = loop != nullptr && !loop->body.empty() ? loop->body.back().as<Store>() : nullptr;
  const auto is_stable_let = [&](const Stmt& stmt) {
    return stmt.as<Let>() != nullptr && is_stable(stmt.as<Let>()->value, kernel);
  };
  if (store == nullptr || store->buffer != sum.name || store->atomic ||
      !fragment_uses(*loop, kernel).at(sum.name).spans_loop || !is_stable(store->value, kernel) ||
      !std::ranges::all_of(std::span(loop->body).first(loop->body.size() - 1), is_stable_let))
    return std::nullopt;
  if (is_zero(store->value)) return Block{};
  if (store->value->op != Op::Select) return std::nullopt;

  Exprs parts = store->value->operands;
  const Expr product = load(sum.name, sum.dtype(), store->indices);
  for (Expr& side : std::span(parts).subspan(1)) {
    if (!is_zero(side) && !is_infinite(side)) return std::nullopt;
    side = is_zero(side) ? product : product + side;
  }
  store->value = apply(Op::Select, parts);
  return Block{std::move(start)};
}

void start_in(Block& block, const Kernel& kernel, Context& context) {
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    for (Block* inner : blocks_of(*stmt)) start_in(*inner, kernel, context);
    auto* gemm = stmt->as<Gemm>();
    if (gemm == nullptr || gemm->clear) continue;
    const Buffer& sum = kernel.buffer(gemm->c.buffer);
    if (sum.space != Space::Fragment || gemm->c != sum.whole() || gemm->a.buffer == sum.name ||
        gemm->b.buffer == sum.name)
      continue;
    const auto start =
        std::find_if(std::make_reverse_iterator(stmt), block.rend(),
                     [&](const Stmt& each) { return names_in(each).contains(sum.name); });
    if (start == block.rend()) continue;
    const std::optional<Block> remainder = remainder_of(*start, sum, kernel);
    if (!remainder) continue;

    context.note(start->location, "the gemm starts `", sum.name, "` from zero");
    gemm->clear = true;
    stmt = std::rotate(std::prev(start.base()), start.base(), stmt + 1);
    if (remainder->empty()) {
      stmt = std::prev(block.erase(stmt));
    } else {
      *stmt = remainder->front();
    }
  }
}

}  // namespace

void start_sums(Kernel& kernel, Context& context) { start_in(kernel.body, kernel, context); }

}  // namespace tlt
