// The tiles and knobs of attention. A Problem's batch, m, n and k are the heads of the whole batch,
// the queries, the value size and the head size. The number of keys is absent on purpose: it grows
// with every step of decoding. Its variant is causal. An elaborate one has a mask, dropout or a
// score option.
//
// In the backward a block owns `block_n` keys or queries, and takes `block_m` of the others a step.
#pragma once

#include "tuning/tunable.h"

namespace tlt::jit {

/// Up to this many, as in decoding, `splits` is a knob, so that the number of keys changes no key.
inline constexpr int kFewQueries = 16;

const Tunable& tunable_attention(bool backward);

}  // namespace tlt::jit
