// How many blocks share a sum in each of attention's kernels.
#pragma once

#include "families/attention/calls.h"
#include "tuning/problem.h"

namespace tlt::jit {

/// A split kernel has a key of its own, and the number of keys decides whether a call needs it. A
/// bundle must serve any number, so it is also given the two last.
enum class Splitting : uint8_t { AsNeeded, Never, IfEverNeeded };

/// A call, and the tiles that it has been given.
struct TiledCall {
  const AttentionOperands& operands;
  const Problem& problem;
  const Configuration& tiling;
  const Device& device;
};

struct KeySplits {
  int count = 1;
  int most = kMostSplits;  ///< That the merge is compiled for. It does not follow the keys.
};

/// Of the forward's keys. With few queries the configuration decides, and nothing else.
KeySplits key_splits(const TiledCall& call, Splitting splitting);

struct QuerySplits {
  int heads = 1;  ///< Of those that share their keys,
  int steps = 1;  ///< and of each one's queries.
};

/// Of the backward's walk for dK and dV. See kernels/key_blocks.py.
QuerySplits query_splits(const TiledCall& call, bool adds_parts, Splitting splitting);

/// Of the items, heads and rows that a tile of `d_mask` is summed over.
int mask_splits(const TiledCall& call, const TensorArgument& d_mask);

}  // namespace tlt::jit
