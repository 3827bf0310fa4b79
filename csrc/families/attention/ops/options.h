// Checking what a language model adds to plain attention.
#pragma once

#include "families/attention/ops/inputs.h"

namespace tlt::ops {

/// Requires the operands of plain attention. Throws a UserError, as `AttentionInputs` does.
void add_options(const AttentionOptions& options, const Input& q, jit::AttentionOperands& operands);

/// The slots that a sequence can have in k and v.
int64_t capacity_of(const jit::AttentionOperands& operands);

}  // namespace tlt::ops
