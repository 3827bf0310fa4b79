#include "ir/derivative.h"

#include <numbers>

#include "ir/visit.h"
#include "support/error.h"

namespace tlt {
namespace {

Expr over(const Expr& a, const Expr& b) { return apply(Op::Divide, {a, b}); }

/// With respect to operand `index` alone. None where that is zero.
Expr partial(const Expr& y, size_t index) {
  const Expr& x = y.operand(index);
  const Expr& other = y->operands[y->operands.size() - 1 - index];
  switch (y->op) {
    case Op::Add:
      return real(1);
    case Op::Subtract:
      return real(index == 0 ? 1 : -1);
    case Op::Negate:
      return real(-1);
    case Op::Multiply:
      return other;
    case Op::Divide:
      return index == 0 ? over(1, other) : over(y, x) * -1;
    case Op::Abs:
      return select(less(x, 0), real(-1), cast(less(0, x), DType::Float32));
    case Op::Exp:
      return y;
    case Op::Exp2:
      return y * real(std::numbers::ln2);
    case Op::Log:
      return over(1, x);
    case Op::Log2:
      return over(real(std::numbers::log2e), x);
    case Op::Sqrt:
      return over(real(0.5), y);
    case Op::Rsqrt:
      return over(y * real(-0.5), x);
    case Op::Tanh:
      return 1 - y * y;
    case Op::Sigmoid:
      return y * (1 - y);
    case Op::Erf:
      return apply(Op::Exp, {x * x * -1}) * real(2 * std::numbers::inv_sqrtpi);
    case Op::Sin:
      return apply(Op::Cos, {x});
    case Op::Cos:
      return apply(Op::Sin, {x}) * -1;
    case Op::Pow:
      // A power of zero, or to zero, is flat. The formulas would give 0 times infinity there.
      return index == 0 ? select(equal(other, 0), real(0), other * apply(Op::Pow, {x, other - 1}))
                        : select(equal(y, 0), real(0), y * apply(Op::Log, {other}));
    case Op::Cast:
      return y->type == DType::Unknown || is_float(y->type) ? real(1) : Expr();
    case Op::Reinterpret:
      fail("`reinterpret` has no derivative. Write the function with arithmetic.");
    default:
      return {};
  }
}

/// Leaves out a factor of 1, and cancels `c` against `1 / c`, as in the slope of
/// `c * f(x * (1 / c))`.
Expr times(const Expr& a, const Expr& b) {
  if (a == real(1) || b == real(1)) return a == real(1) ? b : a;
  const bool cancels = b->op == Op::Multiply && b.operand(1) == over(1, a);
  return cancels ? b.operand(0) : a * b;
}

}  // namespace

Expr derivative(const Expr& value, const std::string& name) {
  const Expr flat = real(0);
  if (value->op < Op::Add || !names_in(value).contains(name))
    return value->op == Op::Variable && value->name == name ? real(1) : flat;
  Exprs slopes;
  for (const Expr& operand : value->operands) slopes.push_back(derivative(operand, name));
  // The side that is not taken may have a slope of NaN, so it must not be multiplied by zero.
  if (value->op == Op::Select) return select(value.operand(0), slopes[1], slopes[2]);
  if (value->op == Op::Min || value->op == Op::Max) {
    const size_t first = slopes[0] == flat ? 0 : 1;
    return select(equal(value, value.operand(first)), slopes[first], slopes[1 - first]);
  }
  Expr sum = flat;
  for (size_t i = 0; i < slopes.size(); ++i) {
    const Expr outer = slopes[i] == flat ? Expr() : partial(value, i);
    if (!outer) continue;
    const Expr term = times(outer, slopes[i]);
    sum = sum == flat ? cast(term, DType::Float32) : sum + term;
  }
  return sum;
}

}  // namespace tlt
