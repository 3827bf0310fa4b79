#include "analysis/in_place.h"

#include <algorithm>

#include "analysis/effects.h"

namespace tlt {

Names written_before(const Program& program, const std::string& input) {
  Names so_far;
  Names before_last_read;
  for (const Kernel& kernel : program.kernels) {
    walk(kernel.body, [&](const Stmt& stmt) {
      // A loop's later steps follow all of its writes.
      Effects effects = stmt.as<For>() != nullptr ? effects_of(stmt) : own_effects(stmt);
      if (own_effects(stmt).reads.contains(input)) before_last_read = so_far;
      so_far.merge(effects.writes);
    });
  }
  return before_last_read;
}

bool are_accessed_alike(const Program& program, const std::string& a, const std::string& b) {
  std::vector<std::vector<Range>> accesses;
  const auto add = [&](const std::string& buffer, const auto& indices) {
    if (buffer != a && buffer != b) return;
    std::vector<Range>& ranges = accesses.emplace_back();
    for (const auto& index : indices) ranges.push_back(Range{index});
  };
  for (const Kernel& kernel : program.kernels) {
    walk(kernel.body, [&](const Stmt& stmt) {
      for (const Region* region : regions_of(stmt)) add(region->buffer, region->ranges);
      if (const auto* store = stmt.as<Store>()) add(store->buffer, store->indices);
    });
    for (const Stmt& stmt : kernel.body) {
      walk_exprs(stmt, [&](const Expr& expr) {
        if (expr->op == Op::Load) add(expr->name, expr->operands);
      });
    }
  }
  return std::ranges::adjacent_find(accesses, std::not_equal_to()) == accesses.end();
}

}  // namespace tlt
