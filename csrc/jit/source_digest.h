// Which compiler this is.
#pragma once

#include <string_view>

namespace tlt::jit {

/// A hash of the core's sources, which cmake/digest.py computes. Two builds of one revision agree
/// on it, whatever machine made them, and so can read each other's kernels.
std::string_view source_digest();

}  // namespace tlt::jit
