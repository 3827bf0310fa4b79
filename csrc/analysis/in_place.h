// What a program would do if its caller passed one tensor as both an input and an output.
#pragma once

#include <string>

#include "ir/program.h"
#include "ir/visit.h"

namespace tlt {

/// The buffers that a block may already have written when it reads `input`.
Names written_before(const Program& program, const std::string& input);

/// Whether every access to the two tensors has the same indices. If they are one tensor, each block
/// then reads only what it overwrites itself.
bool are_accessed_alike(const Program& program, const std::string& a, const std::string& b);

}  // namespace tlt
