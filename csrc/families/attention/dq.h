// Which way the backward takes to dQ.
#pragma once

#include "families/attention/splits.h"
#include "families/attention/tuning.h"

namespace tlt::jit {

enum class Dq : uint8_t {
  Added,       ///< The blocks that own keys add their shares to a float32 sum, in any order.
  Ordered,     ///< They add them in the order of their keys.
  Recomputed,  ///< A kernel of its own computes the scores again, and needs no sum.
};

/// That a query sees, as far as the host knows.
int64_t mean_keys(const AttentionOperands& operands, const Problem& problem);

/// The cheapest for that many keys. Clearing the sum and rounding it cost each query the same, and
/// recomputing costs for each key.
Dq way_to_dq(const TiledCall& call, const Passes& passes, bool is_deterministic, int64_t keys);

}  // namespace tlt::jit
