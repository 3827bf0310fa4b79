#include "ir/operators.h"

#include <array>

namespace tlt {
namespace {

using P = Precedence;

/// In the order of Op, and then the spellings for bools.
constexpr std::array<Operator, 45> kOperators{{
    {Op::Add, "+", 2, P::Sum, Typing::Numeric},
    {Op::Subtract, "-", 2, P::Sum, Typing::Numeric},
    {Op::Multiply, "*", 2, P::Product, Typing::Numeric},
    {Op::Divide, "/", 2, P::Product, Typing::Real},
    {Op::FloorDivide, "//", 2, P::Product, Typing::Integral},
    {Op::Modulo, "%", 2, P::Product, Typing::Integral},
    {Op::ShiftLeft, "<<", 2, P::Shift, Typing::Integral},
    {Op::ShiftRight, ">>", 2, P::Shift, Typing::Integral},
    {Op::And, "&", 2, P::And, Typing::Bitwise},
    {Op::Or, "|", 2, P::Or, Typing::Bitwise},
    {Op::Xor, "^", 2, P::Xor, Typing::Bitwise},
    {Op::Less, "<", 2, P::Comparison, Typing::Comparison},
    {Op::LessEqual, "<=", 2, P::Comparison, Typing::Comparison},
    {Op::Equal, "==", 2, P::Comparison, Typing::Comparison},
    {Op::NotEqual, "!=", 2, P::Comparison, Typing::Comparison},
    {Op::Negate, "-", 1, P::Prefix, Typing::Numeric},
    {Op::Not, "!", 1, P::Prefix, Typing::Logical},
    {Op::Invert, "~", 1, P::Prefix, Typing::Bitwise},
    {Op::Min, "min", 2, P::Atom, Typing::Numeric},
    {Op::Max, "max", 2, P::Atom, Typing::Numeric},
    {Op::Abs, "abs", 1, P::Atom, Typing::Numeric},
    {Op::CeilDivide, "ceildiv", 2, P::Atom, Typing::Integral},
    {Op::Exp, "exp", 1, P::Atom, Typing::Real},
    {Op::Exp2, "exp2", 1, P::Atom, Typing::Real},
    {Op::Log, "log", 1, P::Atom, Typing::Real},
    {Op::Log2, "log2", 1, P::Atom, Typing::Real},
    {Op::Sqrt, "sqrt", 1, P::Atom, Typing::Real},
    {Op::Rsqrt, "rsqrt", 1, P::Atom, Typing::Real},
    {Op::Tanh, "tanh", 1, P::Atom, Typing::Real},
    {Op::Sigmoid, "sigmoid", 1, P::Atom, Typing::Real},
    {Op::Erf, "erf", 1, P::Atom, Typing::Real},
    {Op::Sin, "sin", 1, P::Atom, Typing::Real},
    {Op::Cos, "cos", 1, P::Atom, Typing::Real},
    {Op::Pow, "pow", 2, P::Atom, Typing::Real},
    {Op::Floor, "floor", 1, P::Atom, Typing::Real},
    {Op::Ceil, "ceil", 1, P::Atom, Typing::Real},
    {Op::Round, "round", 1, P::Atom, Typing::Real},
    {Op::Trunc, "trunc", 1, P::Atom, Typing::Real},
    {Op::Select, "select", 3, P::Atom, Typing::Choice},
    {Op::Cast, "cast", 2, P::Atom, Typing::OfType},
    {Op::Reinterpret, "reinterpret", 2, P::Atom, Typing::OfType},
    {Op::Lowest, "lowest", 1, P::Atom, Typing::OfType},
    {Op::Highest, "highest", 1, P::Atom, Typing::OfType},
    {Op::And, "&&", 2, P::LogicalAnd, Typing::Logical},
    {Op::Or, "||", 2, P::LogicalOr, Typing::Logical},
}};

}  // namespace

std::span<const Operator> operators() { return kOperators; }

const Operator& operator_of(Op op) {
  return kOperators.at(static_cast<size_t>(op) - static_cast<size_t>(Op::Add));
}

Operator operator_of(const Node& node) {
  if (node.type == DType::Bool && node.op == Op::And) return kOperators[kOperators.size() - 2];
  if (node.type == DType::Bool && node.op == Op::Or) return kOperators.back();
  return operator_of(node.op);
}

}  // namespace tlt
