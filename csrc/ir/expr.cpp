#include "ir/expr.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/facts.h"
#include "ir/operators.h"
#include "ir/simplify.h"
#include "support/error.h"

namespace tlt {
namespace {

/// The type in which two values are combined.
DType common_type(DType a, DType b) {
  const DType type = std::max({a, b, DType::Int32});
  return is_float(type) ? DType::Float32 : type;
}

void convert(Exprs& operands, DType type, size_t first = 0) {
  for (size_t i = first; i < operands.size(); ++i) operands[i] = cast(operands[i], type);
}

/// Converts the operands as the operator needs, and returns the type of its result.
DType promote(Op op, Exprs& operands) {
  const Operator& row = operator_of(op);
  const DType first = operands.front()->type;
  const DType last = operands.back()->type;
  const DType common = common_type(first, last);
  const auto wrong = [&](std::string_view expected) {
    fail("`", row.spelling, "` takes ", expected, ", but got ",
         join(operands, " and ", [](const Expr& operand) { return to_text(operand->type); }),
         ". Add a cast.");
  };
  switch (row.typing) {
    case Typing::OfType:
      if (last != DType::Type) wrong("a type as its last argument");
      return named_type(operands.back());
    case Typing::Choice: {
      operands[0] = cast(operands[0], DType::Bool);
      const DType type = operands[1]->type == last ? last : common_type(operands[1]->type, last);
      if (type != DType::Type) convert(operands, type, 1);
      return type;
    }
    case Typing::Comparison:
      if (first != last || is_narrow_float(first)) convert(operands, common);
      return DType::Bool;
    case Typing::Logical:
      convert(operands, DType::Bool);
      return DType::Bool;
    case Typing::Real:
      convert(operands, DType::Float32);
      return DType::Float32;
    case Typing::Bitwise:
      if (first == DType::Bool && last == DType::Bool) return DType::Bool;
      [[fallthrough]];
    case Typing::Integral:
      if (!is_integer(common)) wrong("integers");
      [[fallthrough]];
    case Typing::Numeric:
      if (common > DType::Float32) wrong("numbers");
      convert(operands, common);
  }
  return common;
}

}  // namespace

Expr::Expr(int64_t value)
    : Expr(integer(value, value == static_cast<int32_t>(value) ? DType::Int32 : DType::Int64)) {}

Expr::Expr(Node node) {
  node.facts = derive_facts(node);
  node_ = std::make_shared<const Node>(std::move(node));
}

const Expr& Expr::operand(size_t index) const { return node_->operands.at(index); }

std::optional<int64_t> Expr::constant() const {
  return node_ && node_->op == Op::Integer ? std::optional(node_->integer) : std::nullopt;
}

bool Expr::is_multiple_of(int64_t divisor) const { return node_->facts.multiple % divisor == 0; }

bool Expr::operator==(const Expr& other) const {
  if (node_ == other.node_) return true;
  if (!node_ || !other.node_) return false;
  const Node& a = *node_;
  const Node& b = *other.node_;
  return a.op == b.op && a.type == b.type && a.integer == b.integer && a.name == b.name &&
         std::bit_cast<int64_t>(a.real) == std::bit_cast<int64_t>(b.real) &&
         a.template_arguments == b.template_arguments && a.operands == b.operands;
}

Expr integer(int64_t value, DType type) {
  const int unused = 64 - 8 * size_in_bytes(type);
  const uint64_t high = static_cast<uint64_t>(value) << unused;
  const int64_t wrapped = is_unsigned(type) ? static_cast<int64_t>(high >> unused)
                                            : static_cast<int64_t>(high) >> unused;
  return Expr(Node{.op = Op::Integer,
                   .type = type,
                   .integer = type == DType::Bool ? static_cast<int64_t>(value != 0) : wrapped});
}

Expr boolean(bool value) { return integer(static_cast<int64_t>(value), DType::Bool); }

Expr real(double value) {
  return Expr(Node{.op = Op::Real, .type = DType::Float32, .real = static_cast<float>(value)});
}

Expr zero(DType type) { return cast(0, type); }

Expr type_name(DType type) {
  return Expr(Node{.op = Op::TypeName, .type = DType::Type, .integer = static_cast<int64_t>(type)});
}

Expr variable(std::string name, DType type, Facts facts) {
  return Expr(Node{.op = Op::Variable, .type = type, .name = std::move(name), .facts = facts});
}

Expr load(std::string buffer, DType type, Exprs indices) {
  return Expr(Node{
      .op = Op::Load, .type = type, .operands = std::move(indices), .name = std::move(buffer)});
}

Expr address(std::string buffer, Expr index) {
  return Expr(Node{.op = Op::Address,
                   .type = DType::Handle,
                   .operands = {std::move(index)},
                   .name = std::move(buffer)});
}

Expr call(std::string name, Exprs arguments, std::vector<int64_t> template_arguments, DType result,
          Facts facts) {
  return Expr(Node{.op = Op::Call,
                   .type = result,
                   .operands = std::move(arguments),
                   .name = std::move(name),
                   .template_arguments = std::move(template_arguments),
                   .facts = facts});
}

Expr apply(Op op, Exprs operands) {
  const Operator& row = operator_of(op);
  require(operands.size() == row.arity, "`", row.spelling, "` takes ", row.arity,
          " arguments, but got ", operands.size());
  const bool unbound = std::ranges::any_of(
      operands, [](const Expr& operand) { return operand->type == DType::Unknown; });
  const DType type = unbound ? DType::Unknown : promote(op, operands);
  Node node{.op = op, .type = type, .operands = std::move(operands)};
  if (type == DType::Unknown) return Expr(std::move(node));
  Expr simpler = simplify(node);
  return simpler ? simpler : Expr(std::move(node));
}

Expr with_operands(const Expr& expr, Exprs operands) {
  if (expr->op >= Op::Add) return apply(expr->op, std::move(operands));
  Node node = *expr;
  node.operands = std::move(operands);
  return Expr(std::move(node));
}

DType named_type(const Expr& type) {
  return type->op == Op::TypeName ? static_cast<DType>(type->integer) : DType::Unknown;
}

}  // namespace tlt
