// The tiles of kernels/mla.py. In its Problem, m rows share their keys, n is the size of a value
// and k that of a key. The variant is sparse, and an elaborate one has an 8-bit cache.
#pragma once

#include "tuning/tunable.h"

namespace tlt::jit {

const Tunable& tunable_mla();

/// Where a problem's tiles lie. The program explains each.
struct Places {
  bool holds_latent = false;
  bool holds_rotary = false;
  bool lands_narrow = false;
};

Places places_of(const Problem& problem, const Target& target);

/// Those in which a tile of latents comes.
int pieces_of(const Configuration& tile, const Problem& problem, const Target& target);

}  // namespace tlt::jit
