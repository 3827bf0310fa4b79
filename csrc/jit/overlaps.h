// Which of a call's tensors share memory. A caller may pass one tensor twice, or views that
// overlap.
#pragma once

#include <bitset>
#include <span>

#include "jit/call.h"
#include "support/plan.h"
#include "support/specialization.h"

namespace tlt::jit {

/// False only if no byte is in both. It sees that columns of one matrix are apart.
bool may_share_bytes(const TensorArgument& a, const TensorArgument& b);

/// Whether equal indices name the same element in both.
bool are_same_view(const TensorArgument& a, const TensorArgument& b);

/// Sets `memory` and `view` in the classes of tensors that overlap one which is written.
void note_overlaps(std::span<const TensorArgument> tensors, const std::bitset<kMaxTensors>& written,
                   std::span<TensorClass> classes);

}  // namespace tlt::jit
