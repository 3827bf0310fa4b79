#include "ir/facts.h"

#include <algorithm>
#include <numeric>

#include "support/arithmetic.h"

namespace tlt {
namespace {

/// Larger divisors tell no pass anything, and their products could overflow.
constexpr int64_t kLargestMultiple = int64_t{1} << 30;

/// Of a sum with the given sign, from its terms and not from its partial sums.
Span span_of(const Node& node, int sign) {
  if (node.op == Op::Add || node.op == Op::Subtract) {
    return span_of(*node.operands[0], sign) +
           span_of(*node.operands[1], node.op == Op::Add ? sign : -sign);
  }
  if (node.op == Op::Multiply && node.operands[1]->op == Op::Integer)
    return scaled(node.operands[0]->facts, Wide{sign} * node.operands[1]->integer);
  return scaled(node.facts, sign);
}

Facts binary_facts(Op op, const Facts& a, const Facts& b) {
  const int64_t common = std::gcd(a.multiple, b.multiple);
  const bool by_constant = b.min == b.max && b.min > 0;
  switch (op) {
    case Op::Multiply: {
      const auto [min, max] = std::minmax(
          {Wide{a.min} * b.min, Wide{a.min} * b.max, Wide{a.max} * b.min, Wide{a.max} * b.max});
      return between(min, max, Wide{a.multiple} * b.multiple);
    }
    case Op::FloorDivide:
      if (by_constant) {
        return {floor_div(a.min, b.min), floor_div(a.max, b.min),
                a.multiple % b.min == 0 ? a.multiple / b.min : 1};
      }
      return a.min >= 0 && b.min >= 0 ? Facts{0, a.max, 1} : Facts{};
    case Op::Modulo:
      if (b.min < 0 || b.max == 0) return {};
      return {0, a.min >= 0 ? std::min(a.max, b.max - 1) : b.max - 1, common};
    case Op::Min:
      return {std::min(a.min, b.min), std::min(a.max, b.max), common};
    case Op::Max:
      return {std::max(a.min, b.min), std::max(a.max, b.max), common};
    case Op::ShiftRight:
      return a.min >= 0 ? Facts{0, a.max, 1} : Facts{};
    case Op::And:
      return a.min >= 0 && b.min >= 0 ? Facts{0, std::min(a.max, b.max), 1} : Facts{};
    case Op::Or:
    case Op::Xor:
      if (a.min < 0 || b.min < 0 || std::max(a.max, b.max) >= kLargestMultiple) return {};
      return {0, next_power_of_two(std::max(a.max, b.max) + 1) - 1, common & -common};
    default:
      return {};
  }
}

Facts operator_facts(const Node& node) {
  if (node.op == Op::Integer) return between(node.integer, node.integer, node.integer);
  if (node.op < Op::Add) return node.facts;
  const Facts& last = node.operands.back()->facts;
  if (node.op == Op::Select) {
    const Facts& other = node.operands[1]->facts;
    return {std::min(other.min, last.min), std::max(other.max, last.max),
            std::gcd(other.multiple, last.multiple)};
  }
  const Expr& first = node.operands.front();
  if (node.op == Op::Cast) {
    const Facts range = facts_of(node.type);
    const bool fits = first->facts.min >= range.min && first->facts.max <= range.max;
    return fits ? first->facts : Facts{};
  }
  if (node.operands.size() != 2 || is_unsigned(node.type)) return {};  // Unsigned values wrap.
  if (node.op == Op::Add || node.op == Op::Subtract) {
    const Span sum = span_of(node, 1);
    return between(sum.min, sum.max, std::gcd(first->facts.multiple, last.multiple));
  }
  return binary_facts(node.op, first->facts, last);
}

}  // namespace

Span scaled(const Facts& facts, Wide factor) {
  constexpr Wide kFar = Wide{1} << 100;  // Beyond any type, yet millions of these add up safely.
  const auto [min, max] = std::minmax({facts.min * factor, facts.max * factor});
  return {std::clamp(min, -kFar, kFar), std::clamp(max, -kFar, kFar)};
}

Facts between(Wide min, Wide max, Wide multiple) {
  const Facts all;
  const auto saturate = [&](Wide value) {
    return static_cast<int64_t>(std::clamp<Wide>(value, all.min, all.max));
  };
  if (multiple < 0) multiple = -multiple;
  if (multiple > kLargestMultiple)
    multiple = std::min<Wide>(multiple & -multiple, kLargestMultiple);
  return {saturate(min), saturate(max), static_cast<int64_t>(multiple)};
}

Facts facts_of(DType type) {
  if (type == DType::Bool) return {0, 1, 1};
  if (!is_integer(type) || size_in_bytes(type) == 8) return {};
  const int64_t count = int64_t{1} << (8 * size_in_bytes(type));
  return is_unsigned(type) ? Facts::below(count) : Facts{-count / 2, count / 2 - 1, 1};
}

Facts derive_facts(const Node& node) {
  const Facts range = facts_of(node.type);
  if (!is_integer(node.type) || node.type == DType::UInt64) return range;
  const Facts facts = operator_facts(node);
  return {std::clamp(facts.min, range.min, range.max), std::clamp(facts.max, range.min, range.max),
          facts.multiple};
}

}  // namespace tlt
