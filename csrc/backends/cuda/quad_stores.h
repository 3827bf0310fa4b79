// Stores an accumulator to a 16-bit tensor where no shared memory is left to stage it.
//
// A lane holds 2 of each 8 columns, so a plain store fills half a sector. Four lanes first exchange
// their pairs of 32 columns, and each then has 16 bytes of a row:
//
//     columns   0 .. 7    8 .. 15   16 .. 23   24 .. 31
//     lanes     0 1 2 3   0 1 2 3   0 1 2 3    0 1 2 3     =>   0 0 0 0   1 1 1 1   ...
//
// On an H100 that saves sparse MLA 4% to 7%.
#pragma once

#include <optional>

#include "lowering/threads.h"

namespace tlt {

/// Takes a copy from a fragment to a tensor. Nothing unless it is such a store, or if the tensor's
/// rows are not whole, aligned vectors.
std::optional<Block> lower_quad_store(const Copy& copy, Threads& threads);

}  // namespace tlt
