// Launching the programs of kernels/captured.py.
#pragma once

#include "families/attention/routes.h"
#include "kernels/attention_backward.h"

namespace tlt::jit {

/// Makes the call fail if FlexAttention's functions index a tensor out of range. Where the sizes
/// rule that out, nothing is launched.
void check_captured(const AttentionOperands& operands, Executor& executor);

/// After `backward`, whose statistics and tiles these kernels share.
void add_captured_gradients(const kernels::attention_backward::FlashAttnBackward& backward,
                            const AttentionOperands& operands, const AttentionGradients& gradients,
                            const Planner& planner, Executor& executor);

}  // namespace tlt::jit
