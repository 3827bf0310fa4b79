// Where values come from, and who uses a buffer.
#pragma once

#include <string>

#include "analysis/effects.h"

namespace tlt {

/// The lets and loop indices whose values another thread could not work out for itself: they
/// depend on something other than the arguments and the tensors that are only read.
Names unstable_variables(const Kernel& kernel);

/// Whether a statement's own expressions are stable, given that set.
bool has_stable_operands(const Stmt& stmt, const Kernel& kernel, const Names& unstable);

/// A variable, and the lets and loop indices whose values depend on it.
Names variables_following(const Block& block, const std::string& name);

/// Whether two of the kernel's statements may touch one element of a tensor, one of them to write
/// it, or one statement may both read and write it.
bool is_revisited(const Buffer& tensor, const Kernel& kernel);

/// Whether `body[position]` loads a tensor's tile into a fragment that only the next copy reads.
bool is_fetch(const Block& body, size_t position, const Kernel& kernel);

/// The statements that read or write a buffer.
int count_uses(const Block& block, const std::string& buffer);
int count_writers(const Block& block, const std::string& buffer);
int count_readers(const Block& block, const std::string& buffer);

}  // namespace tlt
