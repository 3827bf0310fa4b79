#include "ir/expr_parser.h"

#include <algorithm>
#include <utility>

#include "ir/derivative.h"
#include "ir/foreign.h"
#include "support/error.h"

namespace tlt {
namespace {

const Operator* find_operator(std::string_view spelling, bool (*fits)(const Operator&)) {
  const auto rows = operators();
  const auto row = std::ranges::find_if(
      rows, [&](const Operator& each) { return each.spelling == spelling && fits(each); });
  return row == rows.end() ? nullptr : &*row;
}

bool is_infix(const Operator& row) { return row.precedence < Precedence::Prefix; }
bool is_prefix(const Operator& row) { return row.precedence == Precedence::Prefix; }
bool is_function(const Operator& row) { return row.precedence == Precedence::Atom; }

}  // namespace

ExprParser::Nested::Nested(ExprParser& parser) : parser_(parser) {
  require(++parser.depth_ <= kMaxNesting, "IR line ", parser.tokens.peek().line,
          ": nesting is deeper than ", kMaxNesting, ". Give some of its parts a name.");
}

Expr ExprParser::expr(Precedence loosest) {
  const Nested nested(*this);
  Expr left = operand();
  for (int chained = 0;; ++chained) {
    const std::string_view text = tokens.peek().text;
    const bool mirrored = text == ">" || text == ">=";
    const Operator* row = find_operator(!mirrored ? text : text == ">" ? "<" : "<=", is_infix);
    if (row == nullptr || row->precedence < loosest) return left;
    if (chained == kMaxNesting) tokens.unexpected(cat("at most ", kMaxNesting, " operators"));
    tokens.next();
    Exprs operands{left, expr(tighter(row->precedence))};
    if (mirrored) std::swap(operands[0], operands[1]);
    if (row->typing == Typing::Logical) {
      for (Expr& each : operands) each = build(Op::Cast, {each, type_name(DType::Bool)});
    }
    left = build(row->op, std::move(operands));
  }
}

Exprs ExprParser::exprs(std::string_view open, std::string_view close) {
  return list(open, close, [&] { return expr(); });
}

std::vector<int64_t> ExprParser::integers(std::string_view open, std::string_view close) {
  return list(open, close, [&] { return tokens.integer(); });
}

DType ExprParser::dtype() {
  const auto type = dtype_named(tokens.peek().text);
  if (!type || *type > DType::Type) tokens.unexpected("a type");
  tokens.next();
  return *type;
}

const Buffer& ExprParser::buffer() {
  const auto found = buffers.find(std::string(tokens.peek().text));
  if (found == buffers.end()) tokens.unexpected("a declared buffer");
  tokens.next();
  return found->second;
}

Expr ExprParser::operand() {
  const Token token = tokens.peek();
  if (token.kind == Token::Kind::Integer) return tokens.integer();
  if (token.kind == Token::Kind::Real) return real(tokens.real());
  if (token.kind == Token::Kind::Word) return named();
  if (token.text == "-" && tokens.peek(1).kind == Token::Kind::Integer) {
    tokens.next();
    return static_cast<int64_t>(-static_cast<uint64_t>(tokens.integer()));
  }
  if (const Operator* row = find_operator(token.text, is_prefix)) {
    tokens.next();
    return build(row->op, {expr(Precedence::Prefix)});
  }
  if (tokens.accept("$")) return wrapper_call();
  if (tokens.accept("&")) {
    const std::string name = buffer().name;
    tokens.expect("[");
    const Expr index = expr();
    tokens.expect("]");
    return address(name, index);
  }
  if (!tokens.accept("(")) tokens.unexpected("an expression");
  Expr inner = expr();
  tokens.expect(")");
  return inner;
}

Expr ExprParser::named() {
  const std::string name(tokens.peek().text);
  if (tokens.peek(1).text == "(") {
    if (functions.contains(name)) return function_call();
    if (tokens.accept("derivative")) return derivative_at();
    if (tokens.accept("given")) {
      tokens.expect("(");
      if (!functions.contains(std::string(tokens.peek().text))) tokens.unexpected("a function");
      const bool is_filled = !functions[tokens.word()].empty();
      tokens.expect(")");
      return boolean(is_filled);
    }
    if (const Operator* row = find_operator(name, is_function)) {
      tokens.next();
      return build(row->op, exprs("(", ")"));
    }
  }
  if (const auto found = variables.find(name); found != variables.end()) {
    tokens.next();
    return found->second;
  }
  if (buffers.contains(name)) {
    const DType type = buffer().dtype();
    return load(name, type, exprs("[", "]"));
  }
  if (name == "true" || name == "false") return boolean(tokens.word() == "true");
  if (name == "inf" || name == "nan") return real(tokens.real());
  if (dtype_named(name)) return type_name(dtype());
  tokens.unexpected("a declared name");
}

/// Stops early, since a part that is used twice at each level makes the count exponential.
int ExprParser::nodes_up_to(const Expr& expr, int limit) const {
  if (expr->operands.empty() || std::ranges::count(small_arguments_, expr) > 0) return 1;
  int count = 1;
  for (const Expr& operand : expr->operands) {
    if (count < limit) count += nodes_up_to(operand, limit - count);
  }
  return count;
}

Expr ExprParser::function_call() {
  constexpr int kSmall = 16;
  const std::string name = tokens.word();
  Exprs arguments = exprs("(", ")");
  if (arguments.empty()) tokens.unexpected("an argument before it");
  small_arguments_.clear();
  Exprs small = arguments;
  std::erase_if(small, [&](const Expr& each) { return nodes_up_to(each, kSmall + 1) > kSmall; });
  small_arguments_ = std::move(small);
  for (const Lexer& definition : functions.at(name)) {
    Lexer caller = std::exchange(tokens, definition);
    const auto outer = variables;
    const std::vector<std::string> parameters = list("(", ")", [&] { return tokens.word(); });
    require(parameters.size() <= arguments.size(), "a function for `", name, "` takes ",
            parameters.size(), " arguments, but the program passes ", arguments.size());
    for (size_t i = 0; i < parameters.size(); ++i) variables[parameters[i]] = arguments[i];
    tokens.expect("=");
    arguments[0] = function_body();
    variables = outer;
    tokens = std::move(caller);
  }
  return arguments[0];
}

Expr ExprParser::function_body() {
  while (tokens.accept("let")) {
    const std::string name = tokens.word();
    tokens.expect("=");
    const Expr value = regrouped(expr());
    variables[name] = parts.named(value);
    tokens.expect(";");
  }
  return regrouped(expr());
}

Expr ExprParser::derivative_at() {
  tokens.expect("(");
  if (variables.contains(std::string(tokens.peek().text))) tokens.unexpected("an unused name");
  const std::string name = tokens.word();
  tokens.expect("=");
  const Expr at = parts.named_if_long(cast(expr(), DType::Float32));
  tokens.expect(",");
  variables[name] = variable(name, DType::Float32);
  const Expr slope = derivative(expr(), name, parts);
  variables.erase(name);
  tokens.expect(")");
  return regrouped(parts.rewrite(slope, [&](const Expr& node) {
    return node->op == Op::Variable && node->name == name ? at : node;
  }));
}

Expr ExprParser::regrouped(const Expr& value) const {
  const auto split = [&](const Expr& product) -> std::pair<Expr, Expr> {
    if (product->op != Op::Multiply || product->type != DType::Float32) return {};
    for (const size_t i : {1, 0}) {
      if (std::ranges::includes(scalars, names_in(product.operand(i))))
        return {product.operand(1 - i), product.operand(i)};
    }
    return {};
  };
  return rewrite(value, [&](const Expr& node) {
    const auto [rest, factor] = split(node);
    const auto [varying, inner_factor] = rest ? split(rest) : std::pair<Expr, Expr>();
    return varying ? varying * (inner_factor * factor) : node;
  });
}

Expr ExprParser::wrapper_call() {
  std::string name = tokens.word();
  std::optional<Foreign> foreign;
  if (name == "foreign") foreign = Foreign{tokens.string(), tokens.string()};
  std::vector<int64_t> statics;
  if (tokens.peek().text == "<") statics = integers("<", ">");
  Exprs arguments = exprs("(", ")");
  const DType implied =
      name == "exchange" && !arguments.empty() ? arguments[0]->type : DType::Handle;
  const DType result = tokens.accept(":") ? dtype() : implied;
  if (foreign) return foreign_call(*foreign, std::move(arguments), result);
  return call(std::move(name), std::move(arguments), std::move(statics), result);
}

Expr ExprParser::build(Op op, Exprs operands) const {
  try {
    Expr built = apply(op, std::move(operands));
    require(nodes_up_to(built, kMaxNodes + 1) <= kMaxNodes, "an expression has more than ",
            kMaxNodes, " parts. Give some of them a name.");
    return built;
  } catch (const UserError& error) {
    // The statement's own location comes after it.
    size_t ahead = 0;
    while (tokens.peek(ahead).kind != Token::Kind::String &&
           tokens.peek(ahead).kind != Token::Kind::End) {
      ++ahead;
    }
    const std::string_view file = tokens.peek(ahead).text;
    if (file.empty()) fail("IR line ", tokens.peek().line, ": ", error.what());
    fail(file.substr(1, file.size() - 2), ":", tokens.peek(ahead + 2).text, ": ", error.what());
  }
}

}  // namespace tlt
