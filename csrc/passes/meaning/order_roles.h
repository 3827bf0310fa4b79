// Finds, at compile time, an order of the roles' statements in which no wait ever blocks.
//
// Loops of equal length in different roles become one, so a producer and its consumer turn into the
// plain loop that the scheduler overlaps by itself:
//
//     if $role(1) {
//       for k in 0 .. 64 { until(free); copy a[..] -> tile; arrive(full) }
//     }
//     if $role(2) {
//       for k in 0 .. 64 { until(full); gemm tile, b -> c; arrive(free) }
//     }
//
//     =>  for k in 0 .. 64 { copy a[..] -> tile; gemm tile, b -> c }
//
// The order is guessed from a loop's first steps, and proved by counting the arrivals of all.
#pragma once

#include <optional>

#include "passes/meaning/roles.h"

namespace tlt {

/// Nothing if there is no such order, or if a wait depends on anything but numbers.
/// Requires: within a role, all threads take the same branches around each `$until`.
/// Ensures: no mark of a role and no `$until` remains.
std::optional<Block> order_roles(const Block& block, const Kernel& kernel, const Roles& roles);

}  // namespace tlt
