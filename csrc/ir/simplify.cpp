#include "ir/simplify.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/facts.h"
#include "ir/linear.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

bool is_signed_index(DType type) { return type == DType::Int32 || type == DType::Int64; }

bool is_literal(const Expr& expr) { return expr->op <= Op::TypeName; }

template <class Number>
std::optional<int64_t> compare(Op op, Number a, Number b) {
  switch (op) {
    case Op::Less:
      return a < b;
    case Op::LessEqual:
      return a <= b;
    case Op::Equal:
      return a == b;
    case Op::NotEqual:
      return a != b;
    default:
      return std::nullopt;
  }
}

Expr literal(std::optional<int64_t> value, DType type) {
  return value ? integer(*value, type) : Expr();
}

Expr fold_reals(Op op, double a, double b) {
  switch (op) {
    case Op::Add:
      return real(a + b);
    case Op::Subtract:
      return real(a - b);
    case Op::Multiply:
      return real(a * b);
    case Op::Divide:
      return real(a / b);
    case Op::Negate:
      return real(-a);
    default:
      return literal(compare(op, a, b), DType::Bool);
  }
}

Expr simplify_cast(const Expr& value, DType type) {
  require(type <= DType::Float32 && value->type <= DType::Float32, "cannot cast ", value->type,
          " to ", type, "; both must be numbers");
  if (value->type == type) return value;
  if (value->op == Op::Integer && value->type != DType::UInt64) {
    return is_float(type) ? cast(real(static_cast<double>(value->integer)), type)
                          : integer(value->integer, type);
  }
  if (value->op == Op::Real && is_integer(type) && std::abs(value->real) < 1e18) {
    return integer(static_cast<int64_t>(value->real), type);
  }
  // Widening loses nothing, so narrowing back undoes it.
  const bool widened = value->op == Op::Cast && value.operand(0)->type == type &&
                       ((is_narrow_float(type) && value->type == DType::Float32) ||
                        (type == DType::Int32 && value->type == DType::Int64));
  return widened ? value.operand(0) : Expr();
}

Expr finite_end(DType type, bool highest) {
  if (!is_float(type)) {
    if (type == DType::UInt64) return integer(highest ? -1 : 0, type);
    return integer(highest ? facts_of(type).max : facts_of(type).min, type);
  }
  const double end = type == DType::Float8     ? 448
                     : type == DType::Float8Z  ? 240
                     : type == DType::Float16  ? 65504
                     : type == DType::BFloat16 ? std::bit_cast<float>(0x7f7f0000)
                                               : std::numeric_limits<float>::max();
  return cast(real(highest ? end : -end), type);
}

Expr simplify_logic(Op op, const Expr& a, const Expr& b) {
  if (op == Op::Invert) return negation(a);
  if (op == Op::Not) {
    if (a->op == Op::Not) return a.operand(0);
    const bool ordered = (a->op == Op::Less || a->op == Op::LessEqual) &&
                         is_integer(a.operand(0)->type);  // With a NaN, neither order holds.
    return ordered
               ? apply(a->op == Op::Less ? Op::LessEqual : Op::Less, {a.operand(1), a.operand(0)})
               : Expr();
  }
  if (op != Op::And && op != Op::Or) return {};
  const int64_t neutral = op == Op::And ? 1 : 0;
  if (a.is(neutral) || b.is(1 - neutral) || a == b) return b;
  return b.is(neutral) || a.is(1 - neutral) ? a : Expr();
}

/// A part too small to matter drops out: (8 * i + j) // 16 is i // 2 where j is below 8.
Expr divide_in_steps(const Linear& dividend, int64_t divisor) {
  for (const Linear::Term& term : dividend.terms) {
    const int64_t step = term.coefficient;
    if (step <= 1 || divisor % step != 0) continue;
    const Expr first = dividend.expr() / step;
    const bool is_exact =
        std::ranges::none_of(Linear::of(first).terms, [&](const Linear::Term& part) {
          return part.atom->op == Op::FloorDivide &&
                 std::ranges::count(dividend.terms, part.atom, &Linear::Term::atom) == 0;
        });
    if (is_exact) return first / (divisor / step);
  }
  return {};
}

/// Whether what is left of a dividend cannot overflow, given the quotient of what was taken away.
bool stays_in_type(const Linear& rest, const Linear& whole) {
  const Facts type = facts_of(rest.type);
  const Facts left = rest.range();
  const Facts taken = whole.range();
  // A range is cut to 64 bits, so one that ends where the type does may really go on.
  const bool is_atom =
      rest.terms.size() == 1 && rest.terms[0].coefficient == 1 && rest.constant == 0;
  return is_atom ||
         ((left.max < type.max || taken.min >= 0) && (left.min > type.min || taken.max <= 0));
}

/// Terms that the divisor divides leave the division: (64 * i + j) // 8 is 8 * i + j // 8.
Expr simplify_division(Op op, const Expr& dividend, int64_t divisor) {
  const Linear sum = Linear::of(dividend);
  Linear whole{sum.type};
  Linear rest{sum.type};
  for (const auto& [atom, coefficient] : sum.terms) {
    if (coefficient % divisor == 0) {
      whole.add(atom, coefficient / divisor);
    } else if (atom.is_multiple_of(divisor) && atom != dividend) {
      whole.add(atom / divisor, coefficient);
    } else {
      rest.add(atom, coefficient);
    }
  }
  whole.add(integer(sum.constant / divisor, sum.type), 1);  // An atom's quotient may be a number.
  rest.constant = sum.constant % divisor;
  if (!sum.fits() || !whole.fits() || !stays_in_type(rest, whole)) return {};
  const Expr remainder = rest.expr();
  const int64_t quotient = floor_div(remainder->facts.min, divisor);
  if (quotient == floor_div(remainder->facts.max, divisor)) {
    Linear& result = op == Op::Modulo ? rest : whole;
    result.add(integer(quotient, sum.type), op == Op::Modulo ? -divisor : 1);
    return result.fits() ? result.expr() : Expr();
  }
  if (op == Op::Modulo && remainder.is_multiple_of(divisor)) return zero(sum.type);
  if (remainder == dividend) return op == Op::FloorDivide ? divide_in_steps(rest, divisor) : Expr();
  return op == Op::Modulo ? remainder % divisor : whole.expr() + remainder / divisor;
}

Expr rounded_up_quotient(const Expr& a, const Expr& b) {
  if (!is_unsigned(a->type) && b->facts.min < 0)
    return (a + b - maximum(minimum(b, 1), -1)) / b;  // Less the divisor's sign.
  // A size leaves room below its type's end. A number of which nothing is known may not.
  const bool is_unknown = a->op == Op::Load || (a->op == Op::Variable && a->facts.min < -INT32_MAX);
  return is_unsigned(a->type) || is_unknown ? a / b + minimum(a % b, 1) : (a + b - 1) / b;
}

/// What the range of a - b decides.
Expr simplify_order(Op op, const Expr& a, const Expr& b) {
  Linear difference = Linear::of(a);
  difference.add(b, -1);
  const Facts gap = difference.range();
  if (op == Op::Min || op == Op::Max) {
    if (gap.max <= 0) return op == Op::Min ? a : b;
    return gap.min >= 0 ? (op == Op::Min ? b : a) : Expr();
  }
  if ((op == Op::Equal || op == Op::NotEqual) && gap.min < 0 && gap.max > 0) return {};
  const std::optional<int64_t> at_min = compare<int64_t>(op, gap.min, 0);
  return at_min == compare<int64_t>(op, gap.max, 0) ? literal(at_min, DType::Bool) : Expr();
}

Expr simplify_signed(Op op, const Expr& a, const Expr& b) {
  Linear sum{a->type};
  switch (op) {
    case Op::Add:
    case Op::Subtract:
      sum.add(a, 1);
      sum.add(b, op == Op::Add ? 1 : -1);
      return sum.fits() ? sum.expr() : Expr();
    case Op::Negate:
      return a * -1;
    case Op::Multiply:
      if (a->op == Op::Integer) return b * a;
      if (b->op != Op::Integer) return {};
      sum.add(a, b->integer);
      return sum.fits() ? sum.expr() : Expr();
    case Op::FloorDivide:
    case Op::Modulo:
      return b.constant() > 0 ? simplify_division(op, a, b->integer) : Expr();
    case Op::Xor:
      return a.is(0) ? b : b.is(0) ? a : Expr();
    case Op::Less:
    case Op::LessEqual:
    case Op::Equal:
    case Op::NotEqual:
    case Op::Min:
    case Op::Max:
      return simplify_order(op, a, b);
    default:
      return {};
  }
}

}  // namespace

std::optional<int64_t> fold_integers(Op op, int64_t a, int64_t b) {
  const auto bits = static_cast<uint64_t>(a);
  const bool shifts = b >= 0 && b < 64;
  switch (op) {
    case Op::Add:
      return bits + b;
    case Op::Subtract:
      return bits - b;
    case Op::Multiply:
      return bits * b;
    case Op::FloorDivide:
      return b > 0 ? std::optional(floor_div(a, b)) : std::nullopt;
    case Op::Modulo:
      return b > 0 ? std::optional(floor_mod(a, b)) : std::nullopt;
    case Op::ShiftLeft:
      return shifts ? std::optional<int64_t>(bits << b) : std::nullopt;
    case Op::ShiftRight:
      return shifts ? std::optional(a >> b) : std::nullopt;
    case Op::And:
      return bits & b;
    case Op::Or:
      return bits | b;
    case Op::Xor:
      return bits ^ b;
    case Op::Negate:
      return -bits;
    case Op::Not:
      return a == 0;
    case Op::Invert:
      return ~bits;
    case Op::Min:
      return std::min(a, b);
    case Op::Max:
      return std::max(a, b);
    default:
      return compare(op, a, b);
  }
}

Expr simplify(const Node& node) {
  const Op op = node.op;
  const Expr& a = node.operands.front();
  const Expr& b = node.operands.back();
  switch (op) {
    case Op::Cast:
      return simplify_cast(a, node.type);
    case Op::Reinterpret:
      require(size_in_bytes(a->type) == size_in_bytes(node.type), "cannot reinterpret ", a->type,
              " as ", node.type, "; their sizes must match");
      return a->type == node.type ? a : Expr();
    case Op::Lowest:
    case Op::Highest:
      return finite_end(node.type, op == Op::Highest);
    case Op::CeilDivide:
      return rounded_up_quotient(a, b);
    case Op::Select:
      if (a->op == Op::Integer) return a.is(1) ? node.operands[1] : b;
      return node.operands[1] == b ? b : Expr();
    default:
      break;
  }
  if (is_literal(a) && is_literal(b)) {
    if (a->op == Op::Real) return fold_reals(op, a->real, b->real);
    const bool beyond_int64 = a->type == DType::UInt64 && (a->integer < 0 || b->integer < 0);
    if (op == Op::Invert && a->type == DType::Bool) return negation(a);
    return beyond_int64 ? Expr() : literal(fold_integers(op, a->integer, b->integer), node.type);
  }
  if (a->type == DType::Bool) return simplify_logic(op, a, b);
  if (is_signed_index(a->type)) return simplify_signed(op, a, b);
  if (op == Op::Multiply && b == real(1)) return a;
  return op == Op::Multiply && a == real(1) ? b : Expr();
}

}  // namespace tlt
