#include "ir/derivative.h"

#include <algorithm>
#include <numbers>
#include <utility>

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

class Differentiator {
 public:
  /// `seed` gives the slope of a variable or a load. With `keeps_zeros`, a slope that is zero at
  /// run time stays so, whatever it meets.
  Differentiator(std::function<Expr(const Expr&)> seed, bool keeps_zeros, Parts& parts)
      : seed_(std::move(seed)), keeps_zeros_(keeps_zeros), parts_(parts) {}

  Expr run(const Expr& value) {
    for (const Let& let : parts_.lets_of(value))
      of_parts_[let.name] = parts_.named(slope_of(let.value));
    return slope_of(value);
  }

 private:
  Expr slope_of(const Expr& value) {
    if (value->op == Op::Variable && of_parts_.contains(value->name)) return of_parts_[value->name];
    if (value->op < Op::Add) return seed_(value);
    Exprs slopes;
    for (const Expr& operand : value->operands) slopes.push_back(slope_of(operand));
    if (std::ranges::count(slopes, flat_) == std::ssize(slopes)) return flat_;
    // A slope repeats its function's parts, so it may be some times as long before it needs a name.
    const Expr slope = chained(value, slopes);
    return is_longer(slope, 4 * Parts::kLongest) ? parts_.named(slope) : slope;
  }

  Expr chained(const Expr& value, const Exprs& slopes) {
    // The side that is not taken may have a slope of NaN, so it must not be multiplied by zero.
    if (value->op == Op::Select) return select(value.operand(0), slopes[1], slopes[2]);
    if (value->op == Op::Min || value->op == Op::Max) {
      const size_t first = slopes[0] == flat_ ? 0 : 1;
      return select(equal(value, value.operand(first)), slopes[first], slopes[1 - first]);
    }
    Expr sum = flat_;
    for (size_t i = 0; i < slopes.size(); ++i) {
      const Expr outer = slopes[i] == flat_ ? Expr() : partial(value, i);
      if (!outer) continue;
      const Expr term = product(outer, slopes[i]);
      sum = sum == flat_ ? cast(term, DType::Float32) : sum + term;
    }
    return sum;
  }

  Expr product(const Expr& outer, const Expr& slope) {
    if (!keeps_zeros_ || outer->op == Op::Real) return times(outer, slope);
    const Expr inner = parts_.named(slope);
    return select(equal(inner, 0), flat_, outer * inner);
  }

  Expr flat_ = real(0);
  std::function<Expr(const Expr&)> seed_;
  bool keeps_zeros_;
  Parts& parts_;
  Substitution of_parts_;
};

}  // namespace

Expr derivative(const Expr& value, const std::string& name, Parts& parts) {
  const auto seed = [&](const Expr& leaf) {
    return real(leaf->op == Op::Variable && leaf->name == name ? 1 : 0);
  };
  return Differentiator(seed, false, parts).run(value);
}

Expr derivative(const Expr& value, const Exprs& loads, const Expr& which, Parts& parts) {
  const auto seed = [&](const Expr& leaf) {
    const auto found = std::ranges::find(loads, leaf);
    if (found == loads.end()) return real(0);
    return loads.size() == 1 ? real(1) : cast(equal(which, found - loads.begin()), DType::Float32);
  };
  return Differentiator(seed, loads.size() > 1, parts).run(value);
}

}  // namespace tlt
