// The C++ tests' harness. A failed check ends its test, and the other tests still run.
// It is ours because `./run test` installs only with pip, where the makers of doctest, Catch2 and
// GoogleTest publish nothing.
//
//   TEST(floor_div_rounds_down) {
//     CHECK_EQUAL(floor_div(-1, 4), -1);
//     CHECK_THROWS(target_named("gfx0"), "gfx942");
//   }
#pragma once

#include <exception>
#include <string>
#include <string_view>
#include <type_traits>

#include "support/text.h"

namespace tlt::test {

/// Not a std::exception, so that neither CHECK_THROWS nor the code under test swallows it.
struct Failure {
  std::string message;
};

bool add_test(const char* file, const char* name, void (*body)()) noexcept;
[[noreturn]] void fail_at(const char* file, int line, const std::string& message);

template <class T>
std::string show(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::to_string(value);
  } else if constexpr (requires { to_text(value); }) {
    return to_text(value);
  } else if constexpr (requires { value.begin(); }) {
    return cat("[", join(value, ", ", [](const auto& item) { return show(item); }), "]");
  } else {
    return "?";
  }
}

template <class Actual, class Expected>
void check_equal(const Actual& actual, const Expected& expected, const char* text, const char* file,
                 int line) {
  if (actual == expected) return;
  fail_at(file, line, cat(text, " is\n", show(actual), "\nbut should be\n", show(expected)));
}

void check_contains(std::string_view text, std::string_view part, const char* file, int line);

/// The message of the exception that `action` throws.
template <class Action>
std::string thrown_by(Action action, const char* file, int line) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  fail_at(file, line, "nothing was thrown");
}

}  // namespace tlt::test

#define TEST(name)                                                                      \
  static void test_##name();                                                            \
  static const bool added_##name = ::tlt::test::add_test(__FILE__, #name, test_##name); \
  static void test_##name()

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : ::tlt::test::fail_at(__FILE__, __LINE__, "false: " #__VA_ARGS__))

#define CHECK_EQUAL(actual, ...) \
  ::tlt::test::check_equal(actual, __VA_ARGS__, #actual, __FILE__, __LINE__)

#define CHECK_CONTAINS(text, part) ::tlt::test::check_contains(text, part, __FILE__, __LINE__)

/// `expression` must throw an exception whose message contains `part`.
#define CHECK_THROWS(expression, part) \
  CHECK_CONTAINS(::tlt::test::thrown_by([&] { (void)(expression); }, __FILE__, __LINE__), part)
