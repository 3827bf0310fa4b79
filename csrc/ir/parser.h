// Reading the IR's text. docs/ir.md has the grammar.
#pragma once

#include <string_view>

#include "ir/program.h"
#include "support/specialization.h"

namespace tlt {

/// Checks syntax and scopes, and throws a UserError that names the line. Each call of a
/// `function` becomes the expression that `definitions` give it.
Program parse_program(std::string_view text, const Definitions& definitions = {});

}  // namespace tlt
