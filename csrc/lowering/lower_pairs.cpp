// Numbers that are unpacked from integers are made two at a time, in the halves of one register:
//
//     x[0] = (bits(word >> 4 & 15 | 0x4300) - z) * s
//     x[1] = (bits(word >> 20 & 15 | 0x4300) - z) * s
//
//     =>  x[0 +: 2] = ((word >> 4 & 0x000f000f | 0x43004300) - {z, z}) * {s, s}
//
// The results are the same: float32 has so many bits that a sum or a product of two 16-bit floats
// which is rounded to it, and then again, is the correctly rounded one.
#include <algorithm>

#include "lowering/lower.h"

namespace tlt {
namespace {

constexpr int64_t kHalfBits = 16;
constexpr int64_t kLowHalf = 0xffff;

Expr word(int64_t bits) { return integer(bits, DType::UInt32); }
Expr in_both_halves(int64_t bits) { return word((bits & kLowHalf) * (kLowHalf + 2)); }

/// a | b. Where a is masked, that takes no further instruction.
Expr merged(const Expr& a, const Expr& b) {
  if (a->op != Op::And) return apply(Op::Or, {a, b});
  if (b->op == Op::And && a.operand(0) == b.operand(0))
    return apply(Op::And, {a.operand(0), apply(Op::Or, {a.operand(1), b.operand(1)})});
  return call("mask_and_set", {a.operand(0), a.operand(1), b}, {}, DType::UInt32);
}

/// The low 16 bits of two integers, side by side. Only the `needed` bits of each must be right.
Expr integer_pair(const Expr& low, const Expr& high, int64_t needed = kLowHalf) {
  if (low->op == Op::Integer && low == high) return in_both_halves(low->integer);
  const auto pair = [&](int i, int64_t bits) {
    return integer_pair(low.operand(i), high.operand(i), bits);
  };
  const Op op = low->op == high->op ? low->op : Op::Integer;
  if (op == Op::Cast && is_integer(low.operand(0)->type) && size_in_bytes(low->type) > 1)
    return pair(0, needed);
  if (op == Op::Or) return merged(pair(0, needed), pair(1, needed));
  const bool is_binary = op == Op::And || op == Op::ShiftLeft || op == Op::ShiftRight;
  if (is_binary && low.operand(1).constant() >= 0 && low.operand(1) == high.operand(1)) {
    const int64_t number = low.operand(1)->integer;
    if (op == Op::And) return apply(op, {pair(0, needed & number), in_both_halves(number)});
    if (number == 0) return pair(0, needed);
    // Bits that cross from one half to the other must be of no use.
    const int64_t count = std::min(number, kHalfBits);
    const int64_t source = op == Op::ShiftLeft ? needed >> count : needed << count;
    if (op == Op::ShiftLeft ? source << count == needed : source <= kLowHalf)
      return apply(op, {pair(0, source), word(count)});
  }
  if (op == Op::ShiftRight && low.operand(0) == high.operand(0) && size_in_bytes(low->type) == 4 &&
      (high.operand(1) - low.operand(1)).is(kHalfBits))
    return cast(low, DType::UInt32);
  return apply(Op::Or, {apply(Op::And, {cast(low, DType::UInt32), word(kLowHalf)}),
                        apply(Op::ShiftLeft, {cast(high, DType::UInt32), word(kHalfBits)})});
}

/// A float32 as a number of `type`, if it is known to be one.
Expr narrowed(const Expr& value, DType type) {
  return value->op == Op::Cast && value.operand(0)->type == type ? value.operand(0) : Expr();
}

Expr float_pair(const Expr& low, const Expr& high);

/// Two results of one operator on float32, rounded to `type`. Nothing if that is no single step.
Expr arithmetic_pair(const Expr& low, const Expr& high, DType type) {
  const Op op = low->op;
  if (op != high->op || low->type != DType::Float32 ||
      (op != Op::Add && op != Op::Subtract && op != Op::Multiply))
    return {};
  Exprs pairs;
  for (const int i : {0, 1}) {
    const Expr first = narrowed(low.operand(i), type);
    const Expr second = narrowed(high.operand(i), type);
    if (!first || !second) return {};
    pairs.push_back(float_pair(first, second));
  }
  constexpr int64_t kSign = 0x8000;
  const int64_t one = type == DType::BFloat16 ? 0x3f80 : 0x3c00;
  const Exprs operands =
      op == Op::Multiply
          ? Exprs{pairs[0], pairs[1], in_both_halves(kSign)}
          : Exprs{pairs[1], in_both_halves(op == Op::Add ? one : one | kSign), pairs[0]};
  return call("fma_pairs", operands, {type == DType::BFloat16 ? 1 : 0}, DType::UInt32);
}

Expr float_pair(const Expr& low, const Expr& high) {
  if (low != high && low->op == high->op) {
    if (low->op == Op::Reinterpret && is_integer(low.operand(0)->type))
      return integer_pair(low.operand(0), high.operand(0));
    if (low->op == Op::Cast) {
      if (Expr pair = arithmetic_pair(low.operand(0), high.operand(0), low->type)) return pair;
    }
  }
  return call("to_pair", {low, high}, {}, DType::UInt32);
}

}  // namespace

Block assign_pairs(const Buffer& to, const std::function<Expr(const Expr&)>& value) {
  Block block;  // Written out, since each pair has shifts of its own.
  for (int64_t r = 0; r < to.layout->size(Axis::Register); r += 2)
    block.push_back(
        evaluate("write_pair", {address(to.name, r), float_pair(value(r), value(r + 1))}));
  return block;
}

}  // namespace tlt
