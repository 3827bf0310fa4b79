// The simplifier, against a plain evaluation of random expressions.
#include <algorithm>
#include <random>

#include "analysis/bounds.h"
#include "check.h"
#include "ir/facts.h"
#include "ir/operators.h"
#include "ir/printer.h"
#include "ir/visit.h"

namespace tlt {
namespace {

constexpr size_t kPoints = 24;
using Values = std::array<std::optional<int64_t>, kPoints>;  // Absent where it is undefined.
using Variables = std::map<std::string, Values>;

/// An operator on numbers, with no algebra. It may overflow any type.
std::optional<Wide> operate(Op op, Wide a, Wide b, Wide c) {
  const auto quotient = [&] { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); };
  if (b == 0 && (op == Op::FloorDivide || op == Op::Modulo || op == Op::CeilDivide)) return {};
  if ((b < 0 || b > 30) && (op == Op::ShiftLeft || op == Op::ShiftRight)) return {};
  switch (op) {
      // clang-format off
    case Op::Add: return a + b;
    case Op::Subtract: return a - b;
    case Op::Multiply: return a * b;
    case Op::FloorDivide: return quotient();
    case Op::Modulo: return a - quotient() * b;
    case Op::CeilDivide: return quotient() + (a % b != 0 ? 1 : 0);
    case Op::ShiftLeft: return a * (Wide{1} << b);
    case Op::ShiftRight: return a >> b;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    case Op::Equal: return a == b;
    case Op::NotEqual: return a != b;
    case Op::Negate: return -a;
    case Op::Not: return a == 0;
    case Op::Invert: return ~a;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Abs: return a < 0 ? -a : a;
    case Op::Select: return a != 0 ? b : c;
    default: return a;  // A cast.
      // clang-format on
  }
}

/// What the hardware makes of a simplified expression: its arithmetic wraps.
std::optional<int64_t> evaluate(const Expr& expr, const Variables& variables, size_t point) {
  if (expr->op == Op::Variable) return variables.at(expr->name)[point];
  if (expr->op < Op::Variable) return expr->integer;
  std::array<Wide, 3> operands{};
  for (size_t i = 0; i < expr->operands.size(); ++i) {
    const std::optional<int64_t> value = evaluate(expr.operand(i), variables, point);
    if (!value) return {};
    operands.at(i) = *value;
  }
  const std::optional<Wide> result = operate(expr->op, operands[0], operands[1], operands[2]);
  return result ? integer(static_cast<int64_t>(*result), expr->type).constant() : std::nullopt;
}

struct Sample {
  Expr expr;
  Values values;
  std::string text;  ///< As it was written.
};

class Sampler {
 public:
  Sampler(uint64_t seed, bool has_extremes) : random_(seed), has_extremes_(has_extremes) {
    for (int i = 0; i < 3; ++i) leaves_.push_back(free_variable(cat("v", i)));
  }

  Sample draw(int depth) {
    if (depth == 0) return random_() % 3 == 0 ? literal(number()) : pick(leaves_);
    const Sample a = draw(depth - 1);
    const Sample b =
        random_() % 2 == 0 ? literal(number()) : draw(static_cast<int>(random_() % depth));
    const Op op =
        pick<Op>({Op::Add,      Op::Add,        Op::Add,         Op::Subtract,    Op::Subtract,
                  Op::Multiply, Op::Multiply,   Op::FloorDivide, Op::FloorDivide, Op::Modulo,
                  Op::Modulo,   Op::CeilDivide, Op::Min,         Op::Max,         Op::And,
                  Op::Or,       Op::Xor,        Op::ShiftLeft,   Op::ShiftRight,  Op::Negate,
                  Op::Select,   Op::Cast});
    Sample result;
    if (op == Op::Negate) {
      result = combined(pick<Op>({Op::Negate, Op::Invert, Op::Abs}), {a});
    } else if (op == Op::Select) {
      result = combined(op, {condition(a, b), pick<Sample>({a, b}), draw(0)});
    } else if (op == Op::Cast) {
      const DType type = pick<DType>({DType::Int64, DType::Int64, DType::Int32, DType::Int8});
      result = combined(op, {a, {type_name(type), literal(0).values, to_text(type)}});
    } else {
      result = random_() % 4 == 0 ? combined(op, {b, a}) : combined(op, {a, b});
    }
    return random_() % 5 == 0 ? named(result) : result;
  }

  Sample condition(const Sample& a, const Sample& b) {
    const Sample holds =
        combined(pick<Op>({Op::Less, Op::LessEqual, Op::Equal, Op::NotEqual}), {a, b});
    const auto form = random_() % 4;
    if (form == 0) return combined(Op::Not, {holds});
    return form == 1 ? combined(pick<Op>({Op::And, Op::Or}), {holds, condition(draw(0), b)})
                     : holds;
  }

  Variables variables;

 private:
  template <class T>
  T pick(const std::vector<T>& items) {
    return items[random_() % items.size()];
  }

  int64_t number() {
    if (has_extremes_ && random_() % 4 == 0)
      return pick<int64_t>({INT32_MIN, INT32_MAX, 2000000, -2000000, 1000, int64_t{1} << 40});
    return pick<int64_t>({0, 1, 1, -1, 2, 2, 3, -3, 4, 5, 7, 8, -8, 16, 63, 64, 128});
  }

  static Sample literal(int64_t value) {
    Sample sample{value, {}, to_text(value)};
    sample.values.fill(value);
    return sample;
  }

  /// Its range may hold one value, or end at zero, or be negative, or be its type's.
  Sample free_variable(const std::string& name) {
    const int64_t multiple = pick<int64_t>({1, 1, 1, 2, 8, 64});
    const int64_t low = pick<int64_t>({0, 0, 0, 1, 2, -1, -6});
    Facts facts{low * multiple, (low + pick<int64_t>({0, 0, 1, 6, 11, 200})) * multiple, multiple};
    if (has_extremes_ && random_() % 2 == 0) facts = {pick<int64_t>({0, INT32_MIN}), INT32_MAX, 1};
    Values& values = variables[name];
    for (auto& value : values) {
      const uint64_t count = (facts.max - facts.min) / facts.multiple + 1;
      const auto any = facts.min + static_cast<int64_t>(random_() % count) * facts.multiple;
      const int64_t near =
          facts.multiple == 1 ? std::clamp(number() + 1, facts.min, facts.max) : any;
      value = pick<int64_t>({facts.min, facts.max, any, near, near});
    }
    return {variable(name, DType::Int32, facts), values,
            cat(name, "{", facts.min, "..", facts.max, " by ", facts.multiple, "}")};
  }

  /// As a `let` does, which keeps only the facts.
  Sample named(const Sample& value) {
    const std::string name = cat("n", variables.size());
    variables[name] = value.values;
    return leaves_.emplace_back(Sample{variable(name, value.expr->type, value.expr->facts),
                                       value.values, cat("let(", value.text, ")")});
  }

  static Sample combined(Op op, const std::vector<Sample>& operands) {
    Exprs exprs;
    for (const Sample& operand : operands) exprs.push_back(operand.expr);
    Sample result{apply(op, exprs),
                  {},
                  cat("`", operator_of(op).spelling, "`(",
                      join(operands, ", ", [](const Sample& each) { return each.text; }), ")")};
    const Facts type = facts_of(result.expr->type);
    const auto fits = [&](Wide value) { return type.min <= value && value <= type.max; };
    for (size_t point = 0; point < kPoints; ++point) {
      const auto is_defined = [&](const Sample& each) { return each.values[point].has_value(); };
      if (!std::ranges::all_of(operands, is_defined)) continue;
      const auto at = [&](size_t i) -> Wide {
        return i < operands.size() ? operands[i].values[point].value_or(0) : 0;
      };
      const std::optional<Wide> value = operate(op, at(0), at(1), at(2));
      // A quotient that is rounded up is first moved by its divisor.
      const bool has_room =
          op != Op::CeilDivide || (fits(at(0) + at(1) - 1) && fits(at(0) + at(1) + 1));
      if (value && op == Op::Cast) {
        result.values[point] = integer(static_cast<int64_t>(*value), result.expr->type).constant();
      } else if (value && fits(*value) && has_room) {
        result.values[point] = static_cast<int64_t>(*value);
      }
    }
    return result;
  }

  std::mt19937_64 random_;
  bool has_extremes_;
  std::vector<Sample> leaves_;
};

TEST(simplifying_keeps_values_and_facts_hold_of_them) {
  for (uint64_t seed = 0; seed < 30000; ++seed) {
    Sampler sampler(seed, seed % 3 == 0);
    const auto [expr, values, text] = sampler.draw(1 + static_cast<int>(seed % 4));
    for (size_t point = 0; point < kPoints; ++point) {
      if (!values[point]) continue;
      const int64_t value = values[point].value_or(0);
      const auto [min, max, multiple] = expr->facts;
      const bool holds = evaluate(expr, sampler.variables, point) == value && min <= value &&
                         value <= max && (multiple == 0 ? value == 0 : value % multiple == 0);
      if (holds) continue;
      test::fail_at(__FILE__, __LINE__,
                    cat("seed ", seed, ": ", text, " is ", value, " at point ", point,
                        ", but became ", expr, " in ", min, "..", max, " by ", multiple));
    }
  }
}

TEST(a_condition_that_holds_somewhere_is_never_missed) {
  for (uint64_t seed = 0; seed < 5000; ++seed) {
    Sampler sampler(seed, false);  // A loop runs every value of its index, so none may overflow.
    const Sample left = sampler.draw(2);
    const Sample condition = sampler.condition(left, sampler.draw(1));
    const Expr somewhere = holds_somewhere(condition.expr, {{"v0", 1}});
    CHECK(!names_in(somewhere).contains("v0"));
    for (size_t point = 0; point < kPoints; ++point) {
      if (condition.values[point] != 1 || evaluate(somewhere, sampler.variables, point) == 1)
        continue;
      test::fail_at(__FILE__, __LINE__,
                    cat("seed ", seed, ": ", condition.text, " became ", somewhere));
    }
  }
}

}  // namespace
}  // namespace tlt
