// The host's side of kernels/running_softmax.py, which several families' programs use.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace tlt::jit {

/// By how much a score may pass its row's shift. Rounding a weight that is no power of two shows in
/// the gradients of a row that is almost one-hot, so the largest weight cannot be much larger.
double slack_of(const auto& call) {
  constexpr double kLargestWeight = 256;
  return std::min<double>(std::log(kLargestWeight) / (call.late_scale ? call.scale : 1), FLT_MAX);
}

}  // namespace tlt::jit
