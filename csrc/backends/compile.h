// The compiler's entry point: tile IR text in, source and launch plans out.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "support/plan.h"
#include "support/specialization.h"
#include "target/target.h"

namespace tlt {

/// Called after each pass with the kernel's name, the pass's name and the IR that it left.
using PassObserver =
    std::function<void(const std::string& kernel, const std::string& pass, const std::string& ir)>;

/// Thread-safe. Throws a UserError where the program cannot be compiled for the target.
ProgramPlan compile_program(std::string_view ir, const Specialization& specialization,
                            const Target& target, const PassObserver& observer = {});

}  // namespace tlt
