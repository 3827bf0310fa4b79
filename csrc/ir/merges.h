// Atomic stores that do not add. A wrapper around the whole value says what they do instead:
//
//     peak[i] += $atomic_max(value): float32
#pragma once

#include <optional>

#include "ir/stmt.h"

namespace tlt {

/// The prelude's `atomic_merge` takes these numbers.
enum class Merge : uint8_t { Max, Min, Or };

/// Empty for any expression but such a wrapper.
std::optional<Merge> merge_of(const Expr& value);

/// What an atomic store leaves in an element that held `before`.
Expr after_atomic(const Store& store, const Expr& before);

}  // namespace tlt
