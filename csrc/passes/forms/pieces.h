// Parallel loops, taken apart into one assignment each.
#pragma once

#include <functional>
#include <optional>

#include "ir/program.h"

namespace tlt {

/// Loop fission. The iterations are independent, so each store to a fragment can have a loop of its
/// own, unless it shares a let with an earlier one. Lets of the indices alone are repeated.
Block pieces_of(const Stmt& stmt, Kernel& kernel);

/// A parallel loop that sets each element of a fragment to one expression.
struct Assignment {
  std::vector<Index> indices;
  Expr element;             ///< A load of it.
  Expr value;               ///< With the loop's lets written out, and its branches as selects.
  bool is_guarded = false;  ///< The loop is one `if` with no `else`, after its lets.

  [[nodiscard]] Stmt loop(const Expr& condition = boolean(true)) const;
};

std::optional<Assignment> assignment_of(const Stmt& stmt, const Kernel& kernel);

/// Offers `change` each assignment in a block. A parallel loop is cut only if it takes one.
void change_assignments(Block& block, Kernel& kernel,
                        const std::function<std::optional<Block>(const Assignment&)>& change);

/// Whether a value only chooses among numbers, by conditions that any thread can compute.
bool chooses_numbers(const Expr& value, const Kernel& kernel);

}  // namespace tlt
