#include "analysis/variation.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ir/printer.h"

namespace tlt {
namespace {

using Kind = Variation::Kind;

double sample(const Expr& expr) {
  switch (expr->op) {
    case Op::Real:
      return expr->real;
    case Op::Negate:
      return -sample(expr.operand(0));
    case Op::Add:
      return sample(expr.operand(0)) + sample(expr.operand(1));
    case Op::Subtract:
      return sample(expr.operand(0)) - sample(expr.operand(1));
    case Op::Multiply:
      return sample(expr.operand(0)) * sample(expr.operand(1));
    case Op::Divide:
      return sample(expr.operand(0)) / sample(expr.operand(1));
    default:
      return 1 + static_cast<double>(std::hash<std::string>()(to_text(expr)) % 999983) / 999983;
  }
}

bool is_zero(const Expr& coefficient) { return coefficient == real(0); }

Variation scaled(Variation value, const Expr& factor) {
  for (Expr* term : {&value.before, &value.after, &value.score}) {
    if (!is_zero(*term)) *term = *term * factor;
  }
  value.constant = {};
  return value;
}

/// Adds two shifts, or multiplies two weights.
Variation summed(Variation a, const Variation& b, const Location& location) {
  if (a.row && b.row && a.row != b.row) {
    if (!a.is_fixed() && !b.is_fixed()) return Variation::unknown(location);
    return a.is_fixed() ? summed({}, b, location) : summed(a, {}, location);
  }
  for (const auto term : {&Variation::before, &Variation::after, &Variation::score}) {
    const bool cancels = are_equal(a.*term, b.*term * real(-1));
    a.*term = cancels ? real(0) : a.*term + b.*term;
  }
  a.pure = a.pure && b.pure;
  a.row = a.row ? a.row : b.row;
  a.constant = {};
  return a;
}

Variation as(Kind kind, Variation value) {
  const bool is_fixed = is_zero(value.before) && is_zero(value.after);
  if (is_fixed) return {};
  value.kind = kind;
  return value;
}

/// What is fixed counts as a weight that the maximum does not scale.
Variation as_factor(const Variation& value) { return value.is_fixed() ? Variation{} : value; }

bool is_weight(const Variation& value) { return value.kind == Kind::Weight || value.is_fixed(); }
bool is_shift(const Variation& value) { return value.kind <= Kind::Shift; }

Variation product_of(Op op, const Variation& a, const Variation& b, const Location& location) {
  const bool divides = op == Op::Divide;
  if (a.kind == Kind::Zero || (!divides && b.kind == Kind::Zero)) return {.kind = Kind::Zero};
  const auto is_linear = [](const Variation& v) {
    return v.kind == Kind::Shift || v.kind == Kind::Peak;
  };
  if (is_linear(a) && b.constant)
    return scaled(a, divides ? apply(Op::Divide, {real(1), b.constant}) : b.constant);
  if (is_linear(b) && a.constant && !divides) return scaled(b, a.constant);
  if (!is_weight(a) || !is_weight(b)) return Variation::unknown(location);
  Variation result = summed(as_factor(a), scaled(as_factor(b), real(divides ? -1 : 1)), location);
  result.pure = false;
  return result.kind == Kind::Unknown ? result : as(Kind::Weight, result);
}

Variation comparison_of(const Expr& expr, const Variation& a, const Variation& b,
                        const Location& location) {
  for (size_t side = 0; side < 2; ++side) {
    const Variation& value = side == 0 ? a : b;
    const Expr& bound = expr.operand(1 - side);
    if (value.kind == Kind::Weight && bound == real(0)) return {};
    const bool is_maximum = value.is_maximum(false) || value.is_maximum(true);
    if (expr->op == Op::Equal && is_maximum && bound == real(-INFINITY))
      return {.kind = Kind::Unset, .row = value.row};
  }
  return Variation::unknown(location);
}

}  // namespace

bool are_equal(const Expr& a, const Expr& b) {
  return std::abs(sample(a) - sample(b)) <= 5e-7 * std::abs(sample(a));
}

bool Variation::is_fixed() const {
  return kind <= Kind::Shift && is_zero(before) && is_zero(after);
}

bool Variation::is_maximum(bool is_after) const {
  return kind == Kind::Shift && pure && is_zero(score) && is_zero(is_after ? before : after) &&
         (is_after ? after : before) == real(1);
}

bool Variation::varies_like(const Variation& other) const {
  return kind == other.kind && are_equal(before, other.before) && are_equal(after, other.after) &&
         (is_fixed() || row == other.row);
}

Variation either_of(const Variation& a, const Variation& b, const Location& location) {
  if (a.kind == Kind::Unknown || b.kind == Kind::Unknown) return a.kind == Kind::Unknown ? a : b;
  if (a.kind == Kind::Zero && (b.kind == Kind::Zero || b.kind == Kind::Weight)) return b;
  if (b.kind == Kind::Zero && a.kind == Kind::Weight) return a;
  if (a.is_fixed() && b.is_fixed()) return {};
  if (!a.varies_like(b) || a.kind > Kind::Weight) return Variation::unknown(location);
  Variation result = a;
  result.pure = a.pure && b.pure && are_equal(a.score, b.score);
  return result;
}

Variation variation_of(const Expr& expr, const std::vector<Variation>& operands,
                       const Location& location) {
  const auto unknown = std::ranges::find(operands, Kind::Unknown, &Variation::kind);
  if (unknown != operands.end()) return *unknown;
  const Variation& a = operands.front();
  const Variation& b = operands.back();
  if (expr->op == Op::Multiply || expr->op == Op::Divide)
    return product_of(expr->op, a, b, location);
  if (expr->op == Op::Select && a.is_fixed()) return either_of(operands[1], b, location);
  if (expr->op == Op::Select && a.kind == Kind::Unset && (b.is_fixed() || b.row == a.row) &&
      (operands[1].is_fixed() || operands[1].row == a.row))
    return b.kind == Kind::Zero ? Variation{} : b;
  const bool are_fixed = std::ranges::all_of(operands, &Variation::is_fixed);

  switch (expr->op) {
    case Op::Add:
    case Op::Subtract:
      if (is_shift(a) && is_shift(b) && (a.kind != Kind::Zero || b.kind != Kind::Zero)) {
        Variation sum = summed(a, scaled(b, real(expr->op == Op::Add ? 1 : -1)), location);
        if (sum.kind == Kind::Zero) sum.kind = Kind::Shift;
        return sum;
      }
      if (a.kind > Kind::Weight || b.kind > Kind::Weight) break;
      if (Variation sum = either_of(a, b, location); sum.kind != Kind::Shift) {
        sum.pure = false;
        return sum;
      }
      break;
    case Op::Negate:
      if (a.kind <= Kind::Weight) return a.kind == Kind::Shift ? scaled(a, real(-1)) : a;
      break;
    case Op::Exp:
    case Op::Exp2:
      if (!is_shift(a)) break;
      return as(Kind::Weight, scaled(a, real(expr->op == Op::Exp ? std::numbers::log2e : 1)));
    case Op::Log:
    case Op::Log2:
      if (a.kind != Kind::Weight) break;
      return as(Kind::Shift, scaled(a, real(expr->op == Op::Log ? std::numbers::ln2 : 1)));
    case Op::Cast:
      // float16 has room only for a weight that is known to be small: exp(score - maximum).
      if (a.kind == Kind::Zero || expr->type == DType::Float32 ||
          (a.kind == Kind::Weight &&
           (expr->type == DType::BFloat16 || (expr->type == DType::Float16 && a.pure))))
        return a.constant ? Variation{} : a;
      break;
    case Op::Less:
    case Op::LessEqual:
    case Op::Equal:
    case Op::NotEqual:
      if (!are_fixed) return comparison_of(expr, a, b, location);
      break;
    default:
      break;
  }
  return are_fixed ? Variation{} : Variation::unknown(location);
}

}  // namespace tlt
