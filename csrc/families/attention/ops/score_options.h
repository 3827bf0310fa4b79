// Makes each function of kernels/score_options.py an argument of attention's operators.
//
// A schema gets at its end the options that it does not name yet. Its kernel takes them together,
// as its first parameter, and the other arguments in their order.
#pragma once

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "jit/call.h"
#include "ops/operator.h"
#include "ops/tensors.h"

namespace tlt::ops {

/// One that is turned on.
struct ScoreOption {
  const jit::Function* function;
  double number = 0;
  OptionalTensor tensor{};
};

using ScoreOptions = std::vector<ScoreOption>;

class Schema {
 public:
  explicit Schema(std::string text);

  [[nodiscard]] const std::string& text() const { return text_; }
  /// Removes the options from a call's stack, and moves the other arguments down.
  ScoreOptions take_options(StableIValue* stack, size_t count) const;

 private:
  std::string text_;
  std::vector<size_t> places_;  ///< Of each option among the arguments.
};

template <class Result, class... Parameters>
void call_unboxed(Result (*kernel)(const ScoreOptions&, Parameters...), const ScoreOptions& options,
                  StableIValue* stack) {
  using torch::stable::detail::from, torch::stable::detail::to;
  const auto results = [&]<size_t... Place>(std::index_sequence<Place...>) {
    return kernel(options, to<std::remove_cvref_t<Parameters>>(stack[Place])...);
  }(std::index_sequence_for<Parameters...>());
  size_t next = 0;
  std::apply([&](const auto&... each) { ((stack[next++] = from(each)), ...); }, results);
}

/// The operator of a kernel that returns a tuple.
template <auto Kernel>
Operator with_score_options(const char* text) {
  static const Schema schema(text);
  return {schema.text(), [](StableIValue* stack, uint64_t arguments, uint64_t /*results*/) {
            call_unboxed(Kernel, schema.take_options(stack, arguments), stack);
          }};
}

}  // namespace tlt::ops
