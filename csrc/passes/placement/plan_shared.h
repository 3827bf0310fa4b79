// Allocates shared memory by live ranges. Here `a` is dead before `b` is written:
//
//     shared a: float32[256]  =>  shared a: float32[256] offset 0
//     shared b: float32[128]      shared b: float32[128] offset 0
#pragma once

#include "passes/context.h"

namespace tlt {

/// Ensures: every shared tile has an offset. One with several slots, or that TMA touches, shares no
/// bytes. Throws a UserError, which lists the tiles, if they do not fit the target.
void plan_shared(Kernel& kernel, Context& context);

int64_t planned_shared_bytes(const Kernel& kernel);

/// The bytes that stay free even if no two tiles share any.
int64_t spare_shared_bytes(const Kernel& kernel, const Context& context);

}  // namespace tlt
