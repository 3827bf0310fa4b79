// TileLang's exponential and logarithm are those of CUDA's library, as PyTorch's are, and its users
// compare such results bit for bit. Ours take fewer instructions, and differ in the last bits.
#pragma once

#include "passes/context.h"

namespace tlt {

/// Turns `$expf(x)` into `exp(x)` and `$logf(x)` into `log(x)`, which every pass and target knows.
/// Returns whether there was one.
bool take_library_math(Kernel& kernel);

/// Turns each `exp` and `log` into the library's function.
void call_library_math(Kernel& kernel, Context& context);

}  // namespace tlt
