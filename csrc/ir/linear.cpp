#include "ir/linear.h"

#include <algorithm>

#include "ir/facts.h"

namespace tlt {
namespace {

/// Builds a node as it is. `apply` would come back here to simplify it.
Expr unsimplified(Op op, const Expr& a, const Expr& b) {
  return Expr(Node{.op = op, .type = a->type, .operands = {a, b}});
}

}  // namespace

Linear Linear::of(const Expr& expr) {
  Linear sum{expr->type};
  sum.add(expr, 1);
  return sum;
}

void Linear::add(const Expr& expr, int64_t scale) {
  const auto multiply_add = [&](Wide a, Wide b, Wide c) {
    const Wide exact = a * b + c;
    has_wrapped = has_wrapped || exact != static_cast<int64_t>(exact);
    return static_cast<int64_t>(exact);
  };
  if (expr->op == Op::Integer) {
    constant = multiply_add(expr->integer, scale, constant);
  } else if (expr->op == Op::Add || expr->op == Op::Subtract) {
    add(expr.operand(0), scale);
    add(expr.operand(1), multiply_add(scale, expr->op == Op::Add ? 1 : -1, 0));
  } else if (expr->op == Op::Multiply && expr.operand(1)->op == Op::Integer) {
    add(expr.operand(0), multiply_add(scale, expr.operand(1)->integer, 0));
  } else {
    auto term = std::ranges::find(terms, expr, &Term::atom);
    if (term == terms.end()) term = terms.insert(term, {expr, 0});
    term->coefficient = multiply_add(scale, 1, term->coefficient);
    if (term->coefficient == 0) terms.erase(term);
  }
}

bool Linear::fits() const {
  const int64_t most = facts_of(type).max;
  const auto holds = [&](int64_t number) { return -most <= number && number <= most; };
  return !has_wrapped && holds(constant) && std::ranges::all_of(terms, holds, &Term::coefficient);
}

Facts Linear::range() const {
  if (has_wrapped) return {};
  Span sum{constant, constant};
  for (const auto& [atom, coefficient] : terms) sum = sum + scaled(atom->facts, coefficient);
  return between(sum.min, sum.max, 1);
}

Expr Linear::expr() const {
  Expr sum;
  const auto append = [&](const Expr& atom, int64_t coefficient) {
    const bool subtract = sum && coefficient < 0;
    Expr term = integer(static_cast<int64_t>(Wide{coefficient} * (subtract ? -1 : 1)), type);
    if (atom) term = term.is(1) ? atom : unsimplified(Op::Multiply, atom, term);
    sum = sum ? unsimplified(subtract ? Op::Subtract : Op::Add, sum, term) : term;
  };
  for (const Term& term : terms) append(term.atom, term.coefficient);
  if (!sum || constant != 0) append({}, constant);
  return sum;
}

}  // namespace tlt
