#include "passes/forms/pieces.h"

#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "ir/parts.h"

namespace tlt {
namespace {

constexpr int kMostNodes = 200;  // Writing out lets could otherwise take exponential time.

/// What `element` holds after a block, given its `value` before. None if the block does more.
Expr value_after(const Block& block, const Expr& element, Expr value, Substitution lets) {
  for (const Stmt& stmt : block) {
    const auto now = [&](const Expr& expr) {
      return substitute(rewrite(expr, [&](const Expr& e) { return e == element ? value : e; }),
                        lets);
    };
    Expr result;
    if (const auto* let = stmt.as<Let>()) {
      result = lets[let->name] = now(let->value);
    } else if (const auto* store = stmt.as<Store>()) {
      if (!store->atomic && store->buffer == element->name && store->indices == element->operands)
        result = value = now(store->value);
    } else if (const auto* branch = stmt.as<If>()) {
      const Expr then = value_after(branch->then, element, value, lets);
      const Expr otherwise = value_after(branch->otherwise, element, value, lets);
      if (then && otherwise) result = value = select(now(branch->condition), then, otherwise);
    }
    if (!result || is_longer(result, kMostNodes)) return {};
  }
  return value;
}

}  // namespace

Block pieces_of(const Stmt& stmt, Kernel& kernel) {
  const auto* loop = stmt.as<Parallel>();
  const auto is_fragment = [&](const std::string& name) {
    return kernel.buffer(name).space == Space::Fragment;
  };
  if (loop == nullptr || !std::ranges::all_of(effects_of(stmt).writes, is_fragment)) return {stmt};
  Block pieces;
  Block repeated;
  Block current;
  Names computed;
  for (auto inner = loop->body.begin(); inner != loop->body.end(); ++inner) {
    current.push_back(*inner);
    if (const auto* let = inner->as<Let>()) {
      if (own_effects(*inner).reads.empty() && !mentions(let->value, computed)) {
        repeated.push_back(*inner);
      } else {
        computed.insert(let->name);
      }
    }
    const Block rest(inner + 1, loop->body.end());
    if (!rest.empty() && (inner->as<Let>() != nullptr || mentions(rest, computed))) continue;
    pieces.push_back(
        {Parallel{loop->indices, std::exchange(current, repeated), loop->layout}, stmt.location});
  }
  return pieces;
}

Stmt Assignment::loop(const Expr& condition) const {
  return {Parallel{indices, when(condition, {{Store{element->name, element->operands, value}}})}};
}

std::optional<Assignment> assignment_of(const Stmt& stmt, const Kernel& kernel) {
  const auto* loop = stmt.as<Parallel>();
  const std::vector<const Store*> stores = find_all<Store>(stmt);
  if (loop == nullptr || loop->layout || stores.empty()) return std::nullopt;
  const Buffer& fragment = kernel.buffer(stores[0]->buffer);
  if (fragment.space != Space::Fragment) return std::nullopt;
  const auto uses = fragment_uses(*loop, kernel);
  const auto is_regular = [](const auto& use) { return use.second.dimensions.has_value(); };
  // A branch may be what keeps the index of a shared tile in range.
  const auto is_unchecked = [&](const std::string& name) {
    return kernel.buffer(name).space == Space::Shared || kernel.buffer(name).space == Space::Local;
  };
  if (!std::ranges::all_of(uses, is_regular) ||
      std::ranges::any_of(effects_of(stmt).reads, is_unchecked))
    return std::nullopt;
  const Expr element = load(fragment.name, fragment.dtype(), stores[0]->indices);
  const Expr value = value_after(loop->body, element, element, {});
  const auto* last = loop->body.back().as<If>();
  const bool is_guarded = stores.size() == 1 && last != nullptr && last->otherwise.empty();
  return value ? std::optional(Assignment{loop->indices, element, value, is_guarded})
               : std::nullopt;
}

void change_assignments(Block& block, Kernel& kernel,
                        const std::function<std::optional<Block>(const Assignment&)>& change) {
  const auto changed = [&](const Stmt& stmt) {
    const std::optional<Assignment> assignment = assignment_of(stmt, kernel);
    return assignment ? change(*assignment) : std::nullopt;
  };
  replace_all<Parallel>(block, [&](Stmt stmt) {
    if (std::optional<Block> whole = changed(stmt)) return *whole;
    const Block pieces = pieces_of(stmt, kernel);
    Block result;
    bool is_taken = false;
    for (const Stmt& piece : pieces) {
      const std::optional<Block> part = pieces.size() > 1 ? changed(piece) : std::nullopt;
      is_taken |= part.has_value();
      append(result, part.value_or(Block{piece}));
    }
    return is_taken ? result : Block{std::move(stmt)};
  });
}

bool chooses_numbers(const Expr& value, const Kernel& kernel) {
  if (value->type == DType::Bool) return is_stable(value, kernel);
  return value->op <= Op::TypeName ||
         (value->op >= Op::Add && std::ranges::all_of(value->operands, [&](const Expr& operand) {
            return chooses_numbers(operand, kernel);
          }));
}

}  // namespace tlt
