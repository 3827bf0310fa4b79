// Reading the IR's text. docs/ir.md has the grammar.
#pragma once

#include <string_view>

#include "ir/program.h"

namespace tlt {

/// Checks syntax and scopes, and throws a UserError that names the line.
Program parse_program(std::string_view text);

}  // namespace tlt
