// From a decoding step's tensors to a call of kernels/append_to_cache.py.
#pragma once

#include <optional>

#include "families/attention/calls.h"

namespace tlt::jit {

struct Rotation {
  TensorArgument cosines;
  TensorArgument sines;
  TensorArgument turned_q;  ///< The result.
  bool interleaved = true;
  bool queries_advance = true;  ///< Otherwise all have the first new key's position.
};

/// Writes `k` and `v` into those of `step`, which must have a cache. It also checks the
/// lengths, items and pages for the attention that follows, and a refused step writes nothing.
void append_to_cache(const AttentionOperands& step, const TensorArgument& k,
                     const TensorArgument& v, const std::optional<Rotation>& rotation,
                     Executor& executor);

/// Only those checks.
void check_cache(const AttentionOperands& step, Executor& executor);

}  // namespace tlt::jit
