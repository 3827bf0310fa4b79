#include "ir/visit.h"

#include <algorithm>
#include <utility>

namespace tlt {
namespace {

/// The const form of a function that lists a statement's parts and changes nothing.
template <class Part>
std::vector<const Part*> read_only(std::vector<Part*> (*parts_of)(Stmt&), const Stmt& stmt) {
  const std::vector<Part*> parts = parts_of(const_cast<Stmt&>(stmt));
  return {parts.begin(), parts.end()};
}

}  // namespace

void walk(const Expr& expr, const std::function<void(const Expr&)>& visit) {
  visit(expr);
  for (const Expr& operand : expr->operands) walk(operand, visit);
}

Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& change) {
  Exprs operands = expr->operands;
  bool changed = false;
  for (Expr& operand : operands) {
    const Node* before = &*operand;
    operand = rewrite(operand, change);
    changed = changed || &*operand != before;
  }
  if (!changed) return change(expr);
  Expr rebuilt = with_operands(expr, std::move(operands));
  // An operator may have folded to an operand, which has been changed already.
  return rebuilt->op < Op::Add && expr->op >= Op::Add ? rebuilt : change(rebuilt);
}

std::vector<Block*> blocks_of(Stmt& stmt) {
  if (auto* branch = stmt.as<If>()) return {&branch->then, &branch->otherwise};
  if (auto* loop = stmt.as<For>()) return {&loop->body};
  if (auto* parallel = stmt.as<Parallel>()) return {&parallel->body};
  return {};
}

std::vector<Region*> regions_of(Stmt& stmt) {
  if (auto* copy = stmt.as<Copy>()) {
    if (copy->ticket) return {&copy->source, &copy->target, &copy->ticket->counter};
    return {&copy->source, &copy->target};
  }
  if (auto* fill = stmt.as<Fill>()) return {&fill->target};
  if (auto* gemm = stmt.as<Gemm>()) return {&gemm->a, &gemm->b, &gemm->c};
  if (auto* reduce = stmt.as<Reduce>()) return {&reduce->source, &reduce->result};
  return {};
}

std::vector<Expr*> exprs_of(Stmt& stmt) {
  std::vector<Expr*> exprs;
  if (auto* let = stmt.as<Let>()) exprs = {&let->value};
  if (auto* branch = stmt.as<If>()) exprs = {&branch->condition};
  if (auto* loop = stmt.as<For>())
    exprs = {&loop->start, &loop->end, &loop->stages, &loop->condition};
  if (auto* fill = stmt.as<Fill>()) exprs = {&fill->value};
  if (auto* evaluation = stmt.as<Evaluate>()) exprs = {&evaluation->call};
  if (auto* copy = stmt.as<Copy>(); copy != nullptr && copy->ticket)
    exprs = {&copy->ticket->number};
  if (auto* store = stmt.as<Store>()) {
    for (Expr& index : store->indices) exprs.push_back(&index);
    exprs.push_back(&store->value);
  } else if (auto* print = stmt.as<Print>()) {
    for (Expr& value : print->values) exprs.push_back(&value);
  } else if (auto* loop = stmt.as<Parallel>()) {
    for (Index& index : loop->indices) exprs.push_back(&index.extent);
  }
  const auto add = [&](Range& range) {
    exprs.insert(exprs.end(), {&range.start, &range.extent, &range.end});
  };
  for (Region* region : regions_of(stmt)) std::ranges::for_each(region->ranges, add);
  if (auto* handoff = stmt.as<Handoff>()) add(handoff->rows);
  std::erase_if(exprs, [](const Expr* expr) { return !*expr; });
  return exprs;
}

std::vector<const Block*> blocks_of(const Stmt& stmt) { return read_only<Block>(blocks_of, stmt); }
std::vector<const Region*> regions_of(const Stmt& stmt) {
  return read_only<Region>(regions_of, stmt);
}
std::vector<const Expr*> exprs_of(const Stmt& stmt) { return read_only<Expr>(exprs_of, stmt); }

void walk(const Block& block, const std::function<void(const Stmt&)>& visit) {
  for (const Stmt& stmt : block) walk(stmt, visit);
}

void walk(const Stmt& stmt, const std::function<void(const Stmt&)>& visit) {
  visit(stmt);
  for (const Block* inner : blocks_of(stmt)) walk(*inner, visit);
}

void update(Block& block, const std::function<void(Stmt&)>& change) {
  for (Stmt& stmt : block) {
    change(stmt);
    for (Block* inner : blocks_of(stmt)) update(*inner, change);
  }
}

void walk_exprs(const Stmt& stmt, const std::function<void(const Expr&)>& visit) {
  walk(stmt, [&](const Stmt& inner) {
    for (const Expr* expr : exprs_of(inner)) walk(*expr, visit);
  });
}

void rewrite(Block& block, const std::function<Block(Stmt)>& change) {
  Block result;
  for (Stmt& stmt : block) {
    for (Block* inner : blocks_of(stmt)) rewrite(*inner, change);
    const Location location = stmt.location;
    for (Stmt& replacement : change(std::move(stmt))) {
      if (replacement.location.file.empty()) replacement.location = location;
      result.push_back(std::move(replacement));
    }
  }
  block = std::move(result);
}

void rewrite_exprs(Block& block, const std::function<Expr(const Expr&)>& change) {
  update(block, [&](Stmt& stmt) {
    for (Expr* expr : exprs_of(stmt)) *expr = rewrite(*expr, change);
  });
}

Expr substitute(const Expr& expr, const Substitution& values) {
  return rewrite(expr, [&](const Expr& node) {
    const auto value = node->op == Op::Variable ? values.find(node->name) : values.end();
    return value == values.end() ? node : value->second;
  });
}

Block substitute(Block block, const Substitution& values) {
  update(block, [&](Stmt& stmt) {
    for (Expr* expr : exprs_of(stmt)) *expr = substitute(*expr, values);
  });
  return block;
}

void rename_buffer(Stmt& stmt, const std::string& from, const std::string& to) {
  for (Region* region : regions_of(stmt)) {
    if (region->buffer == from) region->buffer = to;
  }
  if (auto* store = stmt.as<Store>(); store != nullptr && store->buffer == from) store->buffer = to;
  for (Expr* expr : exprs_of(stmt)) {
    *expr = rewrite(*expr, [&](const Expr& node) {
      if (node->op == Op::Address && node->name == from) return address(to, node.operand(0));
      return node->op == Op::Load && node->name == from ? load(to, node->type, node->operands)
                                                        : node;
    });
  }
  for (Block* inner : blocks_of(stmt)) {
    for (Stmt& child : *inner) rename_buffer(child, from, to);
  }
}

Names names_in(const Expr& expr) {
  Names names;
  walk(expr, [&](const Expr& node) {
    if (node->op >= Op::Variable && node->op <= Op::Address) names.insert(node->name);
  });
  return names;
}

Names names_in(const Stmt& stmt) {
  Names names;
  walk(stmt, [&](const Stmt& inner) {
    for (const Expr* expr : exprs_of(inner)) names.merge(names_in(*expr));
    for (const Region* region : regions_of(inner)) names.insert(region->buffer);
    if (const auto* store = inner.as<Store>()) names.insert({store->buffer, store->previous});
    if (const auto* copy = inner.as<Copy>()) names.insert(copy->staging);
    if (const auto* reduce = inner.as<Reduce>()) names.insert(reduce->scratch);
    if (const auto* handoff = inner.as<Handoff>()) names.insert(handoff->buffer);
  });
  names.erase("");
  return names;
}

Names names_in(const Block& block) {
  Names names;
  for (const Stmt& stmt : block) names.merge(names_in(stmt));
  return names;
}

Names declared_names(const Block& block) {
  Names names;
  walk(block, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) names.insert(let->name);
    if (const auto* loop = stmt.as<For>()) names.insert(loop->name);
    if (const auto* parallel = stmt.as<Parallel>()) {
      for (const Index& index : parallel->indices) names.insert(index.name);
    }
  });
  return names;
}

bool operands_mention(const Stmt& stmt, const Names& names) {
  return std::ranges::any_of(exprs_of(stmt),
                             [&](const Expr* expr) { return mentions(*expr, names); });
}

bool intersect(const Names& a, const Names& b) {
  return std::ranges::any_of(a, [&](const std::string& name) { return b.contains(name); });
}

}  // namespace tlt
