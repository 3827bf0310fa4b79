// Ranges and divisors of integer expressions.
#pragma once

#include "ir/expr.h"

namespace tlt {

using Wide = __int128;

/// A range that may pass every type's.
struct Span {
  Wide min = 0;
  Wide max = 0;

  Span operator+(const Span& other) const { return {min + other.min, max + other.max}; }
};

Span scaled(const Facts& facts, Wide factor);
/// Cut to 64 bits.
Facts between(Wide min, Wide max, Wide multiple);

/// The range of a type. That of uint64 does not fit, so nothing is known of it.
Facts facts_of(DType type);

/// What a node's operands, its type and its own `facts` imply. A signed result never overflows,
/// though the parts of a sum may: see `Linear::expr`.
Facts derive_facts(const Node& node);

}  // namespace tlt
