// A thread-level kernel as a GPU kernel's source and launch plan.
#pragma once

#include <string>

#include "ir/program.h"
#include "ir/visit.h"
#include "support/plan.h"

namespace tlt {

/// Requires: a grid of one index, and planned shared memory that ends at `shared_bytes`.
/// `instructions` is the target's prelude, and `helpers` what it builds on that.
/// `written` names the tensors that the kernel stores to.
/// `receiver`, if any, names a function that the kernel first calls with each of its arguments.
KernelPlan emit_gpu_kernel(Kernel kernel, const Names& written, int64_t shared_bytes,
                           std::string instructions, std::string_view helpers = "",
                           std::string_view receiver = "");

}  // namespace tlt
