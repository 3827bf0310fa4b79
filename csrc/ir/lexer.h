// The tokens of the IR's text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tlt {

struct Token {
  enum class Kind : uint8_t { Word, Integer, Real, String, Symbol, End };

  Kind kind = Kind::End;
  std::string_view text;
  int line = 1;
};

/// A cursor over a text, which must outlive it.
class Lexer {
 public:
  explicit Lexer(std::string_view text);

  [[nodiscard]] const Token& peek(size_t ahead = 0) const;
  Token next();

  /// Takes the next token if it is this word or symbol.
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string word();
  int64_t integer();
  double real();
  /// A quoted string, unescaped.
  std::string string();

  /// Throws a UserError that names the line and the token.
  [[noreturn]] void unexpected(std::string_view expected) const;

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
};

}  // namespace tlt
