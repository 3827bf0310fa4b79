// Makes each function of kernels/score_options.py an argument of attention's operators.
//
// A schema gets at its end the options that it does not name yet. Its kernel takes them together,
// as its first parameter, and the other arguments in their order.
#pragma once

#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "jit/call.h"
#include "ops/tensors.h"

namespace tlt::ops {

/// One that is turned on.
struct ScoreOption {
  const jit::Function* function;
  double number = 0;
  std::optional<Tensor> tensor{};
};

using ScoreOptions = std::vector<ScoreOption>;

class Schema {
 public:
  explicit Schema(std::string text);

  [[nodiscard]] const char* text() const { return text_.c_str(); }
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

/// What a library takes for a kernel, which returns a tuple.
template <auto Kernel, const Schema& kSchema>
void boxed(StableIValue* stack, uint64_t arguments, uint64_t /*results*/) {
  call_unboxed(Kernel, kSchema.take_options(stack, arguments), stack);
}

}  // namespace tlt::ops
