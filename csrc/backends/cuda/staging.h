// Gives an accumulator's copy to a tensor a staging buffer, through which tma_stores.h takes it.
#pragma once

#include <string>

#include "passes/context.h"

namespace tlt {

inline constexpr int64_t kWarpRows = 16;  ///< Of an accumulator, that a warp holds together.

/// Requires: `lay_out_shared`.
/// Ensures: a copy or atomic add from an accumulator to a tensor has a staging
/// buffer, while shared memory lasts.
void stage_stores(Kernel& kernel, Context& context);

/// The same for atomic adds inside loops, which gain more from memory than a ring's second slot.
void stage_sums(Kernel& kernel, Context& context);

/// Of the tensor that a copy writes.
int contiguous_dimension(const Copy& copy, const Kernel& kernel);

/// Whether the tensor is contiguous along the accumulator's rows, so that a warp transposes it.
bool transposes(const Copy& copy, const Kernel& kernel);

/// Of the accumulator's columns, those that a warp stores together. 0 if it cannot.
int64_t panel_columns(const Copy& copy, const Kernel& kernel);

/// Why TMA cannot store to the copy's target, or nothing if it can.
std::string tma_objection(const Copy& copy, const Kernel& kernel);

/// Whether the whole tile lies before the copy's `until`. TMA clips only at the tensor's end.
Expr is_before_ends(const Region& region);

}  // namespace tlt
