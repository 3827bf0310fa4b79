#pragma once

#include "ir/program.h"

namespace tlt::cpu {

/// Packing would otherwise wait for memory while the multipliers idle. So each call of a
/// micro-kernel in a pipelined loop first asks the cache for a few rows of the next step's tiles.
///
/// `lowered` is the body of `loop` with its gemms lowered. It is returned with those requests.
Block with_prefetches(Kernel& kernel, const For& loop, Block lowered);

}  // namespace tlt::cpu
