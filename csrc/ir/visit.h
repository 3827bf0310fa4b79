// Walking and rewriting the IR.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "ir/stmt.h"

namespace tlt {

using Names = std::set<std::string>;
using Substitution = std::map<std::string, Expr>;

/// Visits every node, parents first.
void walk(const Expr& expr, const std::function<void(const Expr&)>& visit);
/// Rebuilds an expression from its leaves up. `change` returns its argument to keep it.
Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& change);

/// A statement's own parts, not those of the statements inside it. Its expressions include those
/// of its regions.
std::vector<Block*> blocks_of(Stmt& stmt);
std::vector<const Block*> blocks_of(const Stmt& stmt);
std::vector<Region*> regions_of(Stmt& stmt);
std::vector<const Region*> regions_of(const Stmt& stmt);
std::vector<Expr*> exprs_of(Stmt& stmt);
std::vector<const Expr*> exprs_of(const Stmt& stmt);

/// Visits every statement, in program order and parents first.
void walk(const Block& block, const std::function<void(const Stmt&)>& visit);
void walk(const Stmt& stmt, const std::function<void(const Stmt&)>& visit);
void update(Block& block, const std::function<void(Stmt&)>& change);
/// Visits every expression node in a statement and in those inside it.
void walk_exprs(const Stmt& stmt, const std::function<void(const Expr&)>& visit);

/// Replaces each statement, inner ones first, with those that `change` returns. They inherit its
/// location where they have none.
void rewrite(Block& block, const std::function<Block(Stmt)>& change);
/// Applies `rewrite` to every expression in a block.
void rewrite_exprs(Block& block, const std::function<Expr(const Expr&)>& change);

/// Replaces variables by name.
Expr substitute(const Expr& expr, const Substitution& values);
Block substitute(Block block, const Substitution& values);
/// Redirects every use of a buffer.
void rename_buffer(Stmt& stmt, const std::string& from, const std::string& to);

/// The variables and buffers that something mentions.
Names names_in(const Expr& expr);
Names names_in(const Stmt& stmt);
Names names_in(const Block& block);
/// The names of lets and loop indices.
Names declared_names(const Block& block);

bool intersect(const Names& a, const Names& b);

/// Whether an expression, a statement or a block mentions any of `names`.
bool mentions(const auto& code, const Names& names) { return intersect(names_in(code), names); }
/// The same for a statement's own expressions.
bool operands_mention(const Stmt& stmt, const Names& names);

/// The statements of one kind in a statement or a block, in program order.
template <class Kind>
std::vector<const Kind*> find_all(const auto& code) {
  std::vector<const Kind*> found;
  walk(code, [&](const Stmt& stmt) {
    if (const auto* node = stmt.as<Kind>()) found.push_back(node);
  });
  return found;
}

template <class Kind>
bool contains(const Stmt& stmt) {
  return !find_all<Kind>(stmt).empty();
}

/// `rewrite` for the statements of one kind. `block` stays whole until the end, so `change` may
/// analyse the kernel that it belongs to.
template <class Kind>
void replace_all(Block& block, const std::function<Block(Stmt)>& change) {
  Block result = block;
  rewrite(result,
          [&](Stmt stmt) { return stmt.as<Kind>() ? change(std::move(stmt)) : Block{stmt}; });
  block = std::move(result);
}

}  // namespace tlt
