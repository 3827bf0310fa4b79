// Reading expressions, given the names that are in scope.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/lexer.h"
#include "ir/operators.h"
#include "ir/parts.h"
#include "ir/program.h"
#include "ir/visit.h"

namespace tlt {

/// Blocks and expressions may nest this deep.
inline constexpr int kMaxNesting = 200;
/// An expression may have this many nodes, written out.
inline constexpr int kMaxNodes = 2048;

class ExprParser {
 public:
  explicit ExprParser(std::string_view text) : tokens(text) {}

  /// An expression with no operator looser than `loosest` outside parentheses.
  Expr expr(Precedence loosest = Precedence::Any);
  /// Items between `open` and `close`, with commas.
  template <class Read>
  auto list(std::string_view open, std::string_view close, Read read) {
    std::vector<decltype(read())> items;
    tokens.expect(open);
    while (!tokens.accept(close)) {
      if (!items.empty()) tokens.expect(",");
      items.push_back(read());
    }
    return items;
  }
  Exprs exprs(std::string_view open, std::string_view close);
  std::vector<int64_t> integers(std::string_view open, std::string_view close);
  DType dtype();
  /// Reads a buffer's name.
  const Buffer& buffer();

  /// Counts one level of nesting for as long as it lives.
  class Nested {
   public:
    explicit Nested(ExprParser& parser);
    ~Nested() { --parser_.depth_; }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;

   private:
    ExprParser& parser_;
  };

  Lexer tokens;
  std::map<std::string, Expr> variables;
  std::map<std::string, Buffer> buffers;
  /// For each `function` of the program, the definitions that fill it, each at its `(`.
  std::map<std::string, std::vector<Lexer>> functions;
  Names scalars;
  /// What functions and derivatives have named. Those lets must come before the statement.
  Parts parts;

 private:
  Expr operand();
  Expr named();
  Expr function_call();
  Expr function_body();
  Expr derivative_at();
  /// Multiplies the factors that are the same for a whole launch first, which takes them out of
  /// the loops: `(x * scale) * gain` becomes `x * (scale * gain)`.
  [[nodiscard]] Expr regrouped(const Expr& value) const;
  Expr wrapper_call();
  Expr build(Op op, Exprs operands) const;
  [[nodiscard]] int nodes_up_to(const Expr& expr, int limit) const;

  int depth_ = 0;
  /// Those of the last call of a function. Each counts as one node, as it does to its author.
  Exprs small_arguments_;
};

}  // namespace tlt
