// How each operator is spelt and typed. The parser and both printers read this one table.
#pragma once

#include <span>
#include <string_view>

#include "ir/expr.h"

namespace tlt {

enum class Typing : uint8_t {
  Numeric,     ///< The operands' common type.
  Integral,    ///< The same, which must be an integer.
  Bitwise,     ///< The same, or bool for bools.
  Real,        ///< float32.
  Logical,     ///< bool, from bool.
  Comparison,  ///< bool, from the common type.
  Choice,      ///< A condition, then two values.
  OfType,      ///< The type that the last operand names.
};

/// Tighter operators come later. A function is Atom.
enum class Precedence : uint8_t {
  Any,
  LogicalOr,
  LogicalAnd,
  Comparison,
  Or,
  Xor,
  And,
  Shift,
  Sum,
  Product,
  Prefix,
  Atom,
};

struct Operator {
  Op op;
  std::string_view spelling;
  size_t arity;
  Precedence precedence;
  Typing typing;
};

/// Every operator from Op::Add on.
std::span<const Operator> operators();
const Operator& operator_of(Op op);

/// The row of an operator node. On bools, And and Or are `&&` and `||`.
Operator operator_of(const Node& node);

inline Precedence tighter(Precedence precedence) {
  return static_cast<Precedence>(static_cast<int>(precedence) + 1);
}

}  // namespace tlt
