// Runs the C++ tests. A test's full name is "<file>.<test>", such as "layout_test.composes".
//   no argument   runs every test
//   WORD...       runs the tests whose full name contains one of the words
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include "check.h"

namespace tlt::test {
namespace {

struct Test {
  std::string name;
  void (*body)();
};

std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

bool passes(const Test& test) {
  std::string problem;
  try {
    test.body();
    return true;
  } catch (const Failure& failure) {
    problem = failure.message;
  } catch (const std::exception& error) {
    problem = cat("unexpected exception: ", error.what());
  }
  std::printf("FAILED %s\n%s\n\n", test.name.c_str(), problem.c_str());
  return false;
}

int run_tests(const std::vector<std::string>& words) {
  int ran = 0;
  int failed = 0;
  for (const Test& test : all_tests()) {
    const auto matches = [&](const auto& word) { return test.name.find(word) != word.npos; };
    if (!words.empty() && std::none_of(words.begin(), words.end(), matches)) continue;
    ++ran;
    if (!passes(test)) ++failed;
  }
  std::printf("%d passed, %d failed\n", ran - failed, failed);
  return ran > 0 && failed == 0 ? 0 : 1;
}

}  // namespace

bool add_test(const char* file, const char* name, void (*body)()) noexcept {
  all_tests().push_back({cat(std::filesystem::path(file).stem().string(), ".", name), body});
  return true;
}

void fail_at(const char* file, int line, const std::string& message) {
  throw Failure{cat(file, ":", line, ": ", message)};
}

void check_contains(std::string_view text, std::string_view part, const char* file, int line) {
  if (text.find(part) == std::string_view::npos) {
    fail_at(file, line, cat("\"", part, "\" is missing from\n", text));
  }
}

}  // namespace tlt::test

int main(int count, char** arguments) {
  return tlt::test::run_tests({arguments + 1, arguments + count});
}
