#include "passes/meaning/hold_handovers.h"

#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/dataflow.h"
#include "analysis/divergence.h"
#include "passes/meaning/own_values.h"

namespace tlt {
namespace {

class Holder {
 public:
  Holder(const Buffer& tile, Kernel& kernel)
      : tile_(tile), kernel_(kernel), divergent_(divergent_names(kernel)) {}

  /// Where a row of the tile is in a fragment too.
  struct Row {
    Exprs slot;  ///< The tile's indices but the last.
    std::string fragment;
  };

  void hold_in(Block& block, std::optional<Row> row) {
    for (Stmt& stmt : block) {
      const bool writes = effects_of(stmt).writes.contains(tile_.name);
      if (writes) row.reset();
      if (diverges(stmt, divergent_) || together_in(stmt) != nullptr) continue;
      if (const std::optional<Exprs> slot = slot_set_by(stmt)) {
        row = {*slot, hold(stmt)};
      } else if (auto* loop = stmt.as<Parallel>()) {
        if (row) redirect(*loop, *row);
      } else {
        for (Block* inner : blocks_of(stmt)) hold_in(*inner, row);
      }
    }
  }

 private:
  /// Whether an index goes through a whole row in a loop.
  [[nodiscard]] bool spans_row(const Expr& index, const Parallel& loop) const {
    return !loop.layout && std::ranges::any_of(loop.indices, [&](const Index& each) {
      return each.variable() == index && each.extent == tile_.sizes.back();
    });
  }

  [[nodiscard]] std::optional<Exprs> slot_set_by(const Stmt& stmt) const {
    const auto is_fragment = [&](const std::string& name) {
      return kernel_.buffer(name).space == Space::Fragment;
    };
    if (tile_.dtype() != DType::Bool && std::ranges::none_of(effects_of(stmt).reads, is_fragment))
      return std::nullopt;
    Exprs slot;
    if (const auto* copy = stmt.as<Copy>()) {
      const std::vector<Range>& ranges = copy->target.ranges;
      if (copy->atomic || copy->target.buffer != tile_.name || copy->target.shape().size() != 1 ||
          ranges.back() != tile_.whole().ranges.back())
        return std::nullopt;
      for (size_t i = 0; i + 1 < ranges.size(); ++i) slot.push_back(ranges[i].start);
    } else {
      const Store* store = sole_store(stmt);
      if (store == nullptr || store->atomic || store->buffer != tile_.name ||
          stmt.as<Parallel>()->indices.size() != 1 ||
          !spans_row(store->indices.back(), *stmt.as<Parallel>()))
        return std::nullopt;
      slot.assign(store->indices.begin(), store->indices.end() - 1);
    }
    const auto is_fixed = [&](const Expr& index) {
      return is_arithmetic(index) && !mentions(index, declared_names({stmt}));
    };
    return std::ranges::all_of(slot, is_fixed) ? std::optional(slot) : std::nullopt;
  }

  /// Has the statement store its row to a new fragment.
  std::string hold(Stmt& stmt) {
    const Buffer& held = kernel_.add_buffer(tile_.name + "_held", Space::Fragment, tile_.dtype(),
                                            {tile_.shape().back()});
    if (auto* copy = stmt.as<Copy>()) {
      copy->target = held.whole();
    } else {
      Store& store = *stmt.as<Parallel>()->body[0].as<Store>();
      store = {held.name, {store.indices.back()}, store.value};
    }
    return held.name;
  }

  void redirect(Parallel& loop, const Row& row) const {
    rewrite_exprs(loop.body, [&](const Expr& expr) {
      const Exprs& at = expr->operands;
      const bool is_held = expr->op == Op::Load && expr->name == tile_.name &&
                           Exprs(at.begin(), at.end() - 1) == row.slot &&
                           spans_row(at.back(), loop);
      return is_held ? load(row.fragment, expr->type, {at.back()}) : expr;
    });
  }

  const Buffer& tile_;
  Kernel& kernel_;
  Names divergent_;
};

}  // namespace

void hold_handovers(Kernel& kernel, Context& context) {
  for (const Buffer& tile : std::deque(kernel.buffers)) {
    if (tile.space != Space::Shared || count_readers(kernel.body, tile.name) == 0) continue;
    Kernel trial = kernel;
    Holder(tile, trial).hold_in(trial.body, std::nullopt);
    rewrite(trial.body, [&](Stmt stmt) {
      const bool fills = stmt.as<Fill>() != nullptr && stmt.as<Fill>()->target.buffer == tile.name;
      return fills ? Block{} : Block{std::move(stmt)};
    });
    if (count_uses(trial.body, tile.name) > 0) continue;
    context.note(tile.location, "`", tile.name, "` passes between the roles in registers");
    trial.remove_buffer(tile.name);
    kernel = std::move(trial);
  }
}

}  // namespace tlt
