// Scalar expressions: immutable trees that are typed and simplified as they are built.
//
// Each integer node knows its range and a number that divides it, so passes ask a node directly:
//
//     Expr lane = variable("lane", DType::Int32, Facts::below(32));
//     Expr column = lane % 4 * 2;      // in [0, 6], a multiple of 2
//     less(column, 8)                  // folds to true
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/dtype.h"

namespace tlt {

enum class Op : uint8_t {
  Integer,   ///< Also a bool.
  Real,      ///< Always float32.
  TypeName,  ///< `integer` holds the DType.
  Variable,
  Load,     ///< Of buffer `name`, at the operands.
  Address,  ///< Thread level: of that element.
  Call,     ///< Thread level: of the prelude's wrapper `name`.
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Modulo,
  ShiftLeft,
  ShiftRight,
  And,
  Or,
  Xor,
  Less,
  LessEqual,
  Equal,
  NotEqual,
  Negate,
  Not,
  Invert,
  Min,
  Max,
  Abs,
  CeilDivide,
  Exp,
  Exp2,
  Log,
  Log2,
  Sqrt,
  Rsqrt,
  Tanh,
  Sigmoid,
  Erf,
  Sin,
  Cos,
  Pow,
  Floor,
  Ceil,
  Round,
  Trunc,
  Select,
  Cast,         ///< Of the first operand, to the type that the second names.
  Reinterpret,  ///< Likewise.
  Lowest,
  Highest,
};

/// What is known about an integer.
struct Facts {
  int64_t min = std::numeric_limits<int64_t>::min();
  int64_t max = std::numeric_limits<int64_t>::max();
  int64_t multiple = 1;  ///< Divides the value. Zero when the value is zero.

  static Facts below(int64_t end) { return {0, end - 1, 1}; }
};

struct Node;

class Expr {
 public:
  /// No expression. Converts to false.
  Expr() = default;
  /// An int32 literal, or an int64 where it does not fit.
  Expr(int64_t value);  // NOLINT(google-explicit-constructor)
  explicit Expr(Node node);

  explicit operator bool() const { return node_ != nullptr; }
  const Node* operator->() const { return node_.get(); }
  const Node& operator*() const { return *node_; }
  [[nodiscard]] const Expr& operand(size_t index) const;

  /// The value of an integer or bool literal.
  [[nodiscard]] std::optional<int64_t> constant() const;
  [[nodiscard]] bool is(int64_t value) const { return constant() == value; }
  [[nodiscard]] bool is_multiple_of(int64_t divisor) const;

  /// Compares structure. `equal` builds a comparison.
  bool operator==(const Expr& other) const;

 private:
  std::shared_ptr<const Node> node_;
};

using Exprs = std::vector<Expr>;

struct Node {
  Op op = Op::Integer;
  DType type = DType::Int32;
  Exprs operands{};
  std::string name{};
  int64_t integer = 0;
  double real = 0;
  std::vector<int64_t> template_arguments{};
  Facts facts{};
};

Expr integer(int64_t value, DType type);
Expr boolean(bool value);
Expr real(double value);
Expr zero(DType type);
Expr type_name(DType type);
Expr variable(std::string name, DType type, Facts facts = {});
Expr load(std::string buffer, DType type, Exprs indices);
Expr address(std::string buffer, Expr index);
/// A wrapper with no result has the type Handle.
Expr call(std::string name, Exprs arguments, std::vector<int64_t> template_arguments = {},
          DType result = DType::Handle, Facts facts = {});

/// Builds any operator from Add on: promotes its operands, checks their types, and simplifies.
Expr apply(Op op, Exprs operands);
/// The same kind of node over other operands.
Expr with_operands(const Expr& expr, Exprs operands);

/// The type that a TypeName stands for, or Unknown.
DType named_type(const Expr& type);

inline Expr operator+(const Expr& a, const Expr& b) { return apply(Op::Add, {a, b}); }
inline Expr operator-(const Expr& a, const Expr& b) { return apply(Op::Subtract, {a, b}); }
inline Expr operator*(const Expr& a, const Expr& b) { return apply(Op::Multiply, {a, b}); }
/// Rounds down.
inline Expr operator/(const Expr& a, const Expr& b) { return apply(Op::FloorDivide, {a, b}); }
inline Expr operator%(const Expr& a, const Expr& b) { return apply(Op::Modulo, {a, b}); }
inline Expr operator^(const Expr& a, const Expr& b) { return apply(Op::Xor, {a, b}); }
inline Expr both(const Expr& a, const Expr& b) { return apply(Op::And, {a, b}); }
inline Expr either(const Expr& a, const Expr& b) { return apply(Op::Or, {a, b}); }
inline Expr negation(const Expr& a) { return apply(Op::Not, {a}); }
inline Expr less(const Expr& a, const Expr& b) { return apply(Op::Less, {a, b}); }
inline Expr at_most(const Expr& a, const Expr& b) { return apply(Op::LessEqual, {a, b}); }
inline Expr equal(const Expr& a, const Expr& b) { return apply(Op::Equal, {a, b}); }
inline Expr minimum(const Expr& a, const Expr& b) { return apply(Op::Min, {a, b}); }
inline Expr maximum(const Expr& a, const Expr& b) { return apply(Op::Max, {a, b}); }
inline Expr cast(const Expr& a, DType type) { return apply(Op::Cast, {a, type_name(type)}); }
inline Expr select(const Expr& condition, const Expr& a, const Expr& b) {
  return apply(Op::Select, {condition, a, b});
}

}  // namespace tlt
