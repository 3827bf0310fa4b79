// Makes room where an author's tiles exceed the target's shared memory, as those written for
// NVIDIA's do on AMD. The kernel is slower than one with smaller tiles, but it runs.
#pragma once

#include <functional>

#include "passes/context.h"
#include "support/error.h"

namespace tlt {

/// What `plan_shared` throws.
struct SharedOverflow : UserError {
  SharedOverflow(const std::string& message, int64_t needed) : UserError(message), bytes(needed) {}
  int64_t bytes;
};

/// Takes a tile out of shared memory. If it only holds part of a tensor, each of its readers loads
/// that part again, into a fragment. Otherwise it becomes a fragment itself.
void vacate_tile(const std::string& name, Kernel& kernel, Context& context);

/// Few tiles without which the kernel fits, or none. `excess` compiles it without some, and gives
/// the bytes that it needs if they are too many, and otherwise zero.
std::vector<std::string> tiles_to_vacate(
    const Kernel& kernel, int64_t needed,
    const std::function<int64_t(const std::vector<std::string>&)>& excess);

}  // namespace tlt
