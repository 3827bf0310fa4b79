#include "ir/parts.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/printer.h"
#include "support/text.h"

namespace tlt {
namespace {

bool fits(const Expr& value, int& room) {
  return --room >= 0 && std::ranges::all_of(value->operands, [&](const Expr& operand) {
    return fits(operand, room);
  });
}

}  // namespace

bool is_longer(const Expr& value, int nodes) { return !fits(value, nodes); }

Expr Parts::named(const Expr& value) {
  if (value->op <= Op::Variable) return value;
  Expr& known = variables_[cat(value->type, " ", value)];
  if (!known) known = lets_.emplace_back(Let{cat("_part_", count_++), value}).variable();
  return known;
}

Expr Parts::named_if_long(const Expr& value) {
  return is_longer(value, kLongest) ? named(value) : value;
}

std::vector<Let> Parts::needed_for(Names needed) const {
  std::vector<Let> found;
  for (const Let& let : std::views::reverse(lets_)) {
    if (needed.contains(let.name)) needed.merge(names_in(found.emplace_back(let).value));
  }
  std::ranges::reverse(found);
  return found;
}

std::vector<Let> Parts::lets_of(const Expr& value) const { return needed_for(names_in(value)); }

void Parts::walk(const Expr& value, const std::function<void(const Expr&)>& visit) const {
  for (const Let& let : lets_of(value)) tlt::walk(let.value, visit);
  tlt::walk(value, visit);
}

bool Parts::mentions(const Expr& value, const std::string& name) const {
  bool found = false;
  walk(value, [&](const Expr& node) { found |= node->name == name; });
  return found;
}

Expr Parts::rewrite(const Expr& value, const std::function<Expr(const Expr&)>& change) {
  Substitution changed;
  const auto through_names = [&](const Expr& node) {
    const auto part = node->op == Op::Variable ? changed.find(node->name) : changed.end();
    return part == changed.end() ? change(node) : part->second;
  };
  for (const Let& let : lets_of(value))
    changed[let.name] = named(tlt::rewrite(let.value, through_names));
  return tlt::rewrite(value, through_names);
}

std::vector<Let> Parts::take(Names needed) {
  std::vector<Let> taken = needed_for(std::move(needed));
  lets_.clear();
  variables_.clear();
  return taken;
}

}  // namespace tlt
