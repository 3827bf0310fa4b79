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

/// The kernels among which the backward divides its three gradients. Wide heads leave one kernel
/// room for fewer than 128 keys, and it then waits for shared memory. Unless a score is costly, it
/// is as fast or faster to keep 128 keys, and to compute the scores again.
struct Passes {
  bool has_value_kernel = false;  ///< Whether dV has its own,
  bool fits_dq = true;            ///< and whether that of dK can also add to dQ.
  bool shares_weights = false;    ///< Whether one kernel does all for wide heads.
  int value_rows = 0;             ///< The queries that the kernel of dV can take in a step.
};

Passes passes_of(const Configuration& tile, const Problem& problem, const Target& target);

const Tunable& tunable_attention(bool backward);

}  // namespace tlt::jit
