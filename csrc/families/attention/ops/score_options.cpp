#include "families/attention/ops/score_options.h"

#include <algorithm>

#include "kernels/score_options.h"

namespace tlt::ops {

using kernels::score_options::kFunctions;
using Takes = jit::Function::Takes;

Schema::Schema(std::string text) : text_(std::move(text)) {
  for (const jit::Function* option : kFunctions) {
    const bool is_tensor = option->takes == Takes::Tensor;
    const std::string declared = cat(is_tensor ? "Tensor? " : "float ", option->name);
    const auto find = [&] {
      return std::min(text_.find(declared + ","), text_.find(declared + "="));
    };
    if (find() == std::string::npos)
      text_.insert(text_.find(") -> "), cat(", ", declared, is_tensor ? "=None" : "=0.0"));
    const std::string before = text_.substr(0, find());
    places_.push_back(std::ranges::count(before, ',') - std::ranges::count(before, '*'));
  }
}

ScoreOptions Schema::take_options(StableIValue* stack, size_t count) const {
  using torch::stable::detail::to;
  ScoreOptions options;
  for (size_t i = 0; i < places_.size(); ++i) {
    ScoreOption option{kFunctions.at(i)};
    if (option.function->takes == Takes::Tensor) {
      option.tensor = to<OptionalTensor>(stack[places_[i]]);
    } else {
      option.number = to<double>(stack[places_[i]]);
    }
    if (option.tensor || option.number != 0) options.push_back(std::move(option));
  }
  for (size_t from = 0, kept = 0; from < count; ++from) {
    if (std::ranges::count(places_, from) == 0) stack[kept++] = stack[from];
  }
  return options;
}

}  // namespace tlt::ops
