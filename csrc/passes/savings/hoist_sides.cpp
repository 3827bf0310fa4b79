#include <algorithm>

#include "analysis/effects.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

class SideHoister {
 public:
  SideHoister(Stmt& stmt, const Names& written, Kernel& kernel)
      : stmt_(stmt),
        loop_(*stmt.as<Parallel>()),
        varying_(declared_names({stmt})),
        written_(written),
        kernel_(kernel) {}

  /// The loops that must come first.
  Block run() {
    update(loop_.body, [&](Stmt& inner) {
      for (Expr* expr : exprs_of(inner)) *expr = hoisted(substitute(*expr, moved_lets_));
      if (const auto* let = inner.as<Let>(); let != nullptr && is_moved(let->value))
        moved_lets_[let->name] = let->value;
    });
    return std::move(before_);
  }

 private:
  [[nodiscard]] static bool divides(const Expr& node) {
    return (node->op == Op::FloorDivide || node->op == Op::Modulo) && !node.operand(1).constant();
  }

  [[nodiscard]] bool is_moved(const Expr& node) const {
    return std::ranges::count(moved_, node, &std::pair<Expr, Expr>::second) > 0;
  }

  /// Whether it is worth a register, and may be computed where the loop would have skipped it.
  [[nodiscard]] bool may_move(const Expr& value) const {
    bool is_costly = false;
    bool is_harmless = true;
    walk(value, [&](const Expr& node) {
      if (is_moved(node)) return;
      is_costly |= node->op == Op::Load || divides(node);
      if (node->op == Op::Load) {
        is_harmless &=
            kernel_.buffer(node->name).space == Space::Global && !written_.contains(node->name);
      }
      if (divides(node)) is_harmless &= node.operand(1)->facts.min >= 1;
      is_harmless &= node->op != Op::Call && node->op != Op::CeilDivide;
    });
    return is_costly && is_harmless;
  }

  /// The one index that a value follows, if a thread meets each of its values several times.
  [[nodiscard]] std::optional<int> side_of(const Expr& value) const {
    Names followed = names_in(value);
    std::erase_if(followed, [&](const std::string& name) { return !varying_.contains(name); });
    for (const int side : {0, 1}) {
      if (followed == Names{loop_.indices[side].name} &&
          loop_.layout->select({side}).size(Axis::Register) < loop_.layout->size(Axis::Register))
        return side;
    }
    return std::nullopt;
  }

  Expr hoisted(const Expr& value) {
    if (value->op <= Op::Variable) return value;
    const std::optional<int> side = side_of(value);
    if (!side || !may_move(value)) {
      Exprs operands;
      for (const Expr& operand : value->operands) operands.push_back(hoisted(operand));
      return with_operands(value, std::move(operands));
    }
    const auto known = std::ranges::find(moved_, value, &std::pair<Expr, Expr>::first);
    if (known != moved_.end()) return known->second;

    const Index& index = loop_.indices[*side];
    const Index own{kernel_.fresh_name(index.name), index.extent};
    const Layout layout = loop_.layout->select({*side});
    const std::string name = kernel_
                                 .add_buffer(*side == 0 ? "of_row" : "of_column", Space::Fragment,
                                             value->type, {loop_.shape()[*side]}, layout)
                                 .name;
    const Store store{name, {own.variable()}, substitute(value, {{index.name, own.variable()}})};
    before_.push_back({Parallel{{own}, {{store, stmt_.location}}, layout}, stmt_.location});
    return moved_.emplace_back(value, load(name, value->type, {index.variable()})).second;
  }

  Stmt& stmt_;
  Parallel& loop_;
  Names varying_;
  const Names& written_;
  Kernel& kernel_;
  std::vector<std::pair<Expr, Expr>> moved_;  ///< Each value, and the load that stands for it.
  Substitution moved_lets_;                   ///< So that what follows from them can move too.
  Block before_;
};

}  // namespace

void hoist_sides(Kernel& kernel, Context& /*context*/) {
  const Names written = changing_buffers(kernel);
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) {
    Block result;
    if (stmt.as<Parallel>()->indices.size() == 2) result = SideHoister(stmt, written, kernel).run();
    result.push_back(std::move(stmt));
    return result;
  });
}

}  // namespace tlt
