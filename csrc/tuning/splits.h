// How many blocks should share one tile's sum. Splitting fills processors that would stand idle,
// and pays for it with float32 parts and a kernel that adds them up.
//
// This is for sums whose length is no part of a `Problem`. It takes under a microsecond, so each
// call asks anew.
#pragma once

#include "tuning/problem.h"

namespace tlt {

/// A kernel's work before it is split.
struct Sums {
  int64_t blocks = 0;
  int64_t steps = 0;      ///< Of the longest block.
  double mean_share = 1;  ///< Of those, what the average block takes.
  DType dtype = DType::Float32;
  double products = 0;  ///< A step's multiply-adds,
  double loaded = 0;    ///< the elements that it loads,
  double results = 0;   ///< and the elements of a block's result.
  int occupancy = 1;    ///< The blocks that share a processor.
  /// A block takes its `steps` so many times. Splits divide the laps first, and then their steps.
  int64_t laps = 1;
  /// Whether parts are added to one sum atomically. Such blocks start as processors come free.
  bool adds_parts = false;
};

/// From 1 to `most`, and a multiple of the laps if it is more. Parts that are stored never take
/// more than a few tiles for each processor.
int best_splits(const Sums& sums, const Target& target, int processors, int most = kMostSplits);

}  // namespace tlt
