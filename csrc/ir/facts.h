// Ranges and divisors of integer expressions.
#pragma once

#include "ir/expr.h"

namespace tlt {

/// The range of a type. That of uint64 does not fit, so nothing is known of it.
Facts facts_of(DType type);

/// What a node's operands, its type and its own `facts` imply. Signed arithmetic never overflows.
Facts derive_facts(const Node& node);

}  // namespace tlt
