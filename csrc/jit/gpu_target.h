// Which of our targets a GPU gets.
#pragma once

#include <span>
#include <string>

#include "target/target.h"

namespace tlt::jit {

/// The target named `architecture`. An NVIDIA card also runs the code of earlier ones with its
/// major number, unless that is for one card alone, as a final "a" says: it gets the latest of
/// those, or the one that TILELANG_TORCH_CUDA_TARGET names. Null if it runs none.
const Target* target_for_gpu(const std::string& architecture,
                             std::span<const Target> targets = all_targets());

}  // namespace tlt::jit
