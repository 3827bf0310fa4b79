// From a step over a cache to a call of kernels/serve.py.
#pragma once

#include "families/attention/calls.h"

namespace tlt::jit {

/// Whether a forward is worth the plan's launch, or needs what only that program has. It never
/// depends on the lengths, which only the device knows.
bool suits_serving(const AttentionOperands& operands, const Device& device, int64_t capacity);

void serve(const AttentionOperands& operands, Executor& executor);

}  // namespace tlt::jit
