#include "passes/meaning/own_values.h"

#include <utility>

#include "support/arithmetic.h"

namespace tlt {

bool is_arithmetic(const Expr& value) {
  bool holds = true;
  walk(value, [&](const Expr& part) {
    const Op op = part->op;
    const bool divides = op == Op::FloorDivide || op == Op::Modulo || op == Op::CeilDivide;
    holds =
        holds && op != Op::Load && op != Op::Call && (!divides || part.operand(1)->facts.min > 0);
  });
  return holds;
}

bool is_short(const Expr& value) {
  constexpr int kMostNodes = 64;
  int nodes = 0;
  walk(value, [&](const Expr& /*part*/) { ++nodes; });
  return nodes <= kMostNodes;
}

const Node* call_in(const Stmt& stmt, std::string_view name) {
  const auto* let = stmt.as<Let>();
  const auto* evaluation = stmt.as<Evaluate>();
  if (let == nullptr && evaluation == nullptr) return nullptr;
  const Node& node = let != nullptr ? *let->value : *evaluation->call;
  return node.op == Op::Call && node.name == name ? &node : nullptr;
}

void substitute_operands(Stmt& stmt, const Substitution& values) {
  for (Expr* expr : exprs_of(stmt)) *expr = substitute(*expr, values);
}

For share_of(Kernel& kernel, Parallel loop, const Expr& thread, int64_t count) {
  const int64_t iterations = product(loop.shape());
  For turns{kernel.fresh_name("turn"), 0, ceil_div(iterations, count)};
  const Expr position = turns.variable() * count + thread;
  Substitution indices;
  int64_t stride = iterations;
  for (const auto& [name, extent] : loop.indices) {
    stride /= extent->integer;
    indices[name] = position / stride % extent;
  }
  turns.body = when(less(position, iterations), substitute(std::move(loop.body), indices));
  return turns;
}

}  // namespace tlt
