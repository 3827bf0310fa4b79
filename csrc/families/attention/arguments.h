// The arguments that all of attention's programs take alike.
#pragma once

#include "families/attention/calls.h"
#include "jit/configurations.h"
#include "jit/tensor_class.h"
#include "kernels/scores.h"

namespace tlt::jit {

/// Lengths change from call to call, so whether one is a multiple of a vector stays out of the key.
inline Operand classified_input(const TensorArgument& tensor) {
  Operand input = classified(tensor);
  if (input.known.unit_dimension == kLength) input.known.whole_vectors = false;
  return input;
}

void fill_common(auto& call, const AttentionOperands& operands, const Device& device) {
  call.q = classified_input(operands.q);
  call.k = classified_input(operands.k);
  call.v = classified_input(operands.v);
  call.maxima = {operands.maxima, {.unit_dimension = kLength}};
  call.sums = {operands.sums, {.unit_dimension = kLength}};
  if (const auto& window = operands.window) {
    call.window_start = {{&kernels::scores::kWindowLeft, {.integer = window->left}}};
    call.window_end = {{&kernels::scores::kWindowRight, {.integer = window->right}}};
  }
  call.change_score = operands.score_options;
  call.scale = static_cast<float>(operands.scale);  // As the kernel will see it.
  call.late_scale = call.scale > 0 && operands.score_options.empty() &&
                    (!operands.mask || operands.mask->dtype == DType::Bool);
  call.fuses_shift = is_half(operands.q.dtype) && device.target->platform != Platform::Cpu;
  call.causal = operands.causal;
  call.is_packed = operands.packed.has_value();
}

/// What a forward takes of its cache, if it has one.
void fill_cache(auto& call, const AttentionOperands& operands) {
  const CacheUse cache = operands.cache.value_or(CacheUse{});
  call.is_cached = operands.cache.has_value();
  call.pages = operands.pages;
  call.page_size = operands.pages ? operands.k.sizes[kLength] : 1;
  call.lengths = cache.lengths;
  call.items = cache.items;
  call.pads = cache.pads;
  call.appended = cache.appended;
  call.checks_cache = operands.cache && !cache.is_checked;
}

/// See `find_keys` in kernels/sequences.py.
inline int64_t whole_steps(const AttentionOperands& operands, const Configuration& tiling) {
  const bool skips_keys = operands.window && (operands.cache || operands.pages);
  return skips_keys && is_batch_invariant() ? tiling.block_n : 0;
}

}  // namespace tlt::jit
