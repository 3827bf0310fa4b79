#include "analysis/steps.h"

#include <algorithm>
#include <cmath>

#include "analysis/effects.h"

namespace tlt {

Steps::Steps(const For& loop, const Kernel& kernel)
    : step_(loop.variable()), changing_(with_aliases(effects_of(loop.body), kernel).writes) {
  changing_.insert(loop.name);
  inner_ = declared_names(loop.body);
  walk(loop.body, [&](const Stmt& stmt) {
    const auto* let = stmt.as<Let>();
    const auto* inner = stmt.as<For>();
    if (let != nullptr) lets_[let->name] = let->value;
    if (let != nullptr && changes(let->value)) changing_.insert(let->name);
    if (let != nullptr && !varies(let->value)) inner_.erase(let->name);
    if (inner != nullptr && changes(inner->start)) changing_.insert(inner->name);
  });
}

bool Steps::move_on(const std::vector<Range>& ranges) const {
  return std::ranges::any_of(ranges, [&](const Range& range) { return moves_on(range); });
}

bool Steps::keep_apart(const std::vector<Range>& ranges, bool has_owners) const {
  const auto moves = [&](const Range& range) { return changes(range.start); };
  return (has_owners && std::ranges::none_of(ranges, moves)) || move_on(ranges);
}

void Steps::add(Linear& sum, const Expr& value, int64_t scale, int depth) const {
  const Linear parts = Linear::of(value);
  for (const auto& [atom, coefficient] : parts.terms) {
    const auto let = atom->op == Op::Variable ? lets_.find(atom->name) : lets_.end();
    if (let != lets_.end() && depth > 0) {
      add(sum, let->second, scale * coefficient, depth - 1);
    } else {
      sum.add(atom, scale * coefficient);
    }
  }
}

bool Steps::moves_on(const Range& range) const {
  constexpr int kDepth = 4;
  Linear sum{range.start->type};
  add(sum, range.start, 1, kDepth);
  double stride = 0;
  double reach = range.extent ? static_cast<double>(range.extent->integer) : 1;
  for (const auto& [atom, coefficient] : sum.terms) {
    const double size = std::abs(static_cast<double>(coefficient));
    if (atom == step_) {
      stride = size;
    } else if (varies(atom)) {
      reach += size * (static_cast<double>(atom->facts.max) - static_cast<double>(atom->facts.min));
    }
  }
  return stride >= reach;
}

}  // namespace tlt
