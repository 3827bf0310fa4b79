#pragma once

#include "ir/program.h"

namespace tlt {

/// Whether a value may be computed sooner, even for a step that never runs: it is stable, and
/// cannot divide by zero.
bool may_run_ahead(const Expr& value, const Kernel& kernel);

}  // namespace tlt
