#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "ir/printer.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

class LoadSharer {
 public:
  explicit LoadSharer(Kernel& kernel) : kernel_(kernel), written_(changing_buffers(kernel)) {}

  Block run(const Block& body) {
    uses_.clear();
    walk(body, [&](const Stmt& stmt) {
      if (stmt.as<Print>() != nullptr) return;  // It hardly ever runs.
      for (const Expr* expr : exprs_of(stmt)) {
        walk(*expr, [&](const Expr& node) {
          if (is_from_tensor(node)) ++uses_[to_text(node)];
        });
      }
    });
    return shared(body, {});
  }

 private:
  /// `known` has the lets of the blocks around.
  Block shared(const Block& block, std::vector<Let> known) {
    Block result;
    for (Stmt stmt : block) {
      for (Expr* expr : exprs_of(stmt)) {
        if (stmt.as<For>() != nullptr) break;  // A loop's condition is computed again and again.
        const size_t before = known.size();
        *expr = with_names(*expr, false, known);
        for (size_t i = before; i < known.size(); ++i) result.push_back({known[i], stmt.location});
        // The statement may change a tile that an index comes from.
        std::erase_if(known, [&](const Let& let) { return reads_tile(let.value); });
      }
      for (Block* inner : blocks_of(stmt)) *inner = shared(*inner, known);
      result.push_back(std::move(stmt));
    }
    return result;
  }

  [[nodiscard]] bool is_from_tensor(const Expr& node) const {
    return node->op == Op::Load && kernel_.buffer(node->name).space == Space::Global;
  }

  /// Whether it may be computed where a `select` or an `and` would have skipped it.
  [[nodiscard]] bool is_harmless(const Expr& value) const {
    bool harmless = true;
    walk(value, [&](const Expr& node) {
      if (node->op == Op::Load) {
        harmless &= kernel_.buffer(node->name).space == Space::Fragment ||
                    (is_from_tensor(node) && !written_.contains(node->name));
      }
      if (node->op == Op::FloorDivide || node->op == Op::Modulo)
        harmless &= node.operand(1)->facts.min >= 1;
    });
    return harmless;
  }

  [[nodiscard]] bool reads_tile(const Expr& value) const {
    bool found = false;
    walk(value, [&](const Expr& node) { found |= node->op == Op::Load && !is_from_tensor(node); });
    return found;
  }

  Expr with_names(const Expr& value, bool is_in_index, std::vector<Let>& known) {
    if (value->operands.empty()) return value;
    const bool loads = is_from_tensor(value);
    Exprs operands;
    for (const Expr& operand : value->operands)
      operands.push_back(with_names(operand, is_in_index || loads, known));
    Expr rest = operands == value->operands ? value : with_operands(value, std::move(operands));
    if (!loads || !is_harmless(rest)) return rest;
    const auto found = std::ranges::find(known, rest, &Let::value);
    if (found != known.end()) return found->variable();
    if (!is_in_index && uses_[to_text(value)] < 2) return rest;
    return known.emplace_back(Let{kernel_.fresh_name(value->name + "_value"), rest}).variable();
  }

  Kernel& kernel_;
  Names written_;
  std::map<std::string, int> uses_;  ///< Of each load in the loop, by its text.
};

}  // namespace

void share_loads(Kernel& kernel, Context& /*context*/) {
  LoadSharer sharer(kernel);
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) -> Block {
    Block& body = stmt.as<Parallel>()->body;
    body = sharer.run(body);
    return {std::move(stmt)};
  });
}

}  // namespace tlt
