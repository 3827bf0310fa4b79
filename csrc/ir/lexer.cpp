#include "ir/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "support/error.h"

namespace tlt {
namespace {

using Kind = Token::Kind;

constexpr std::array<std::string_view, 13> kPairs{"->", "+:", "+=", "..", "//", "<<", ">>",
                                                  "<=", ">=", "==", "!=", "&&", "||"};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

/// The token at the front of `text`, which starts with no white space.
Token scan(std::string_view text, int line) {
  const auto at = [&](size_t i) { return i < text.size() ? text[i] : '\0'; };
  size_t end = 1;
  const auto skip_digits = [&] {
    while (is_digit(at(end))) ++end;
  };
  Kind kind = Kind::Symbol;
  if (is_letter(text[0])) {
    kind = Kind::Word;
    while (is_letter(at(end)) || is_digit(at(end))) ++end;
  } else if (is_digit(text[0])) {
    kind = Kind::Integer;
    skip_digits();
    if (at(end) == '.' && at(end + 1) != '.') {
      kind = Kind::Real;
      ++end;
      skip_digits();
    }
    if (at(end) == 'e' && (is_digit(at(end + 1)) || at(end + 1) == '-' || at(end + 1) == '+')) {
      kind = Kind::Real;
      end += 2;
      skip_digits();
    }
  } else if (text[0] == '"') {
    kind = Kind::String;
    while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
    require(end++ < text.size(), "IR line ", line, ": a string has no closing quote");
  } else if (std::ranges::find(kPairs, text.substr(0, 2)) != kPairs.end()) {
    end = 2;
  }
  return {kind, text.substr(0, end), line};
}

template <class Number>
bool read_number(std::string_view text, Number& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

Lexer::Lexer(std::string_view text) {
  int line = 1;
  while (!text.empty()) {
    size_t length = 1;
    if (text[0] == '\n') {
      ++line;
    } else if (text[0] == '#') {
      length = std::min(text.find('\n'), text.size());
    } else if (text[0] != ' ' && text[0] != '\t' && text[0] != '\r') {
      length = tokens_.emplace_back(scan(text, line)).text.size();
    }
    text.remove_prefix(length);
  }
  tokens_.push_back({Kind::End, "", line});
}

const Token& Lexer::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

Token Lexer::next() {
  const Token token = peek();
  ++position_;
  return token;
}

bool Lexer::accept(std::string_view text) {
  if (text.empty() || peek().text != text) return false;
  next();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) unexpected(cat("`", text, "`"));
}

std::string Lexer::word() {
  if (peek().kind != Kind::Word) unexpected("a name");
  return std::string(next().text);
}

int64_t Lexer::integer() {
  uint64_t value = 0;
  if (peek().kind != Kind::Integer || !read_number(peek().text, value)) unexpected("an integer");
  next();
  return static_cast<int64_t>(value);
}

double Lexer::real() {
  double value = 0;
  if (!read_number(peek().text, value)) unexpected("a number");
  next();
  return value;
}

std::string Lexer::string() {
  if (peek().kind != Kind::String) unexpected("a string");
  const std::string_view quoted = next().text;
  std::string text;
  for (size_t i = 1; i + 1 < quoted.size(); ++i) text += quoted[quoted[i] == '\\' ? ++i : i];
  return text;
}

void Lexer::unexpected(std::string_view expected) const {
  fail("IR line ", peek().line, ": expected ", expected, ", but found ",
       peek().kind == Kind::End ? "the end" : cat("`", peek().text.substr(0, 40), "`"));
}

}  // namespace tlt
