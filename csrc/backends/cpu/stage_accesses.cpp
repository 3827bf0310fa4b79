#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "backends/cpu/passes.h"
#include "ir/linear.h"
#include "ir/merges.h"

namespace tlt::cpu {
namespace {

/// Whether a value can be computed early, outside the conditions around it.
bool is_harmless(const Expr& value) {
  bool harmless = true;
  walk(value, [&](const Expr& node) {
    const bool divides = node->op == Op::FloorDivide || node->op == Op::Modulo;
    harmless = harmless && node->op != Op::Load && !(divides && node.operand(1).constant() <= 0);
  });
  return harmless;
}

/// The part of a tensor that one access covers over a whole loop.
struct Box {
  Region region;
  Exprs within;  ///< The loop's index for each dimension of the region's tile.
};

class Stager {
 public:
  Stager(Kernel& kernel, Stmt loop)
      : kernel_(kernel), stmt_(std::move(loop)), inner_names_(declared_names({stmt_})) {
    for (const Stmt& stmt : body()) {
      const auto* let = stmt.as<Let>();
      if (let == nullptr || let->value->type != DType::Int32) continue;
      const auto is_name = [](const Linear::Term& term) { return term.atom->op == Op::Variable; };
      if (std::ranges::all_of(Linear::of(let->value).terms, is_name)) {
        sums_[let->name] = substitute(let->value, sums_);
      }
    }
  }

  Block run() {
    for (size_t i = 0; i < body().size(); ++i) stage_store(i);
    const Names written = with_aliases(effects_of(body()), kernel_).writes;
    rewrite_exprs(body(), [&](const Expr& node) {
      return node->op == Op::Load && !written.contains(node->name) ? staged_load(node) : node;
    });
    return joined({before_, {stmt_}, after_});
  }

 private:
  Parallel& loop() { return *stmt_.as<Parallel>(); }
  Block& body() { return loop().body; }

  /// Each index must be the same throughout the loop, or that plus a loop index of its own.
  std::optional<Box> box_of(const std::string& buffer, const Exprs& indices) {
    if (kernel_.buffer(buffer).space != Space::Global) return std::nullopt;
    Box box{{buffer, {}}, {}};
    for (const Expr& index : indices) {
      Range range{substitute(index, sums_)};
      for (const Index& candidate : loop().indices) {
        const Expr variable = candidate.variable();
        if (!names_in(range.start).contains(candidate.name)) continue;
        if (range.extent || std::ranges::count(box.within, variable) > 0) return std::nullopt;
        range = {range.start - variable, candidate.extent};
        box.within.push_back(variable);
      }
      if (mentions(range.start, inner_names_) || !is_harmless(range.start)) {
        return std::nullopt;
      }
      box.region.ranges.push_back(range);
    }
    return box.within.empty() ? std::nullopt : std::optional(box);
  }

  Region add_tile(const Region& region) {
    return kernel_.add_buffer_like(region, "_tile", Space::Shared).whole();
  }

  Expr staged_load(const Expr& access) {
    const std::optional<Box> box = box_of(access->name, access->operands);
    if (!box) return access;
    const auto source_of = [](const Stmt& copy) { return copy.as<Copy>()->source; };
    auto copy = std::ranges::find(before_, box->region, source_of);
    if (copy == before_.end())
      copy = before_.insert(copy, {Copy{box->region, add_tile(box->region)}});
    return load(copy->as<Copy>()->target.buffer, access->type, box->within);
  }

  /// The store must be the loop's only one to its tensor, and the last statement to mention it.
  /// Earlier loads then see the old values, since iterations are independent.
  void stage_store(size_t position) {
    auto* store = body()[position].as<Store>();
    if (store == nullptr || !store->previous.empty() || merge_of(store->value)) return;
    const std::optional<Box> box = box_of(store->buffer, store->indices);
    if (!box || box->within.size() != loop().indices.size()) return;
    const Effects own = with_aliases({{}, {store->buffer}}, kernel_);
    for (size_t other = 0; other < body().size(); ++other) {
      const Effects effects = with_aliases(effects_of(body()[other]), kernel_);
      if (other < position && effects.writes.contains(store->buffer)) return;
      if (other > position && effects.conflicts_with(own)) return;
    }
    const Region tile = add_tile(box->region);
    after_.push_back({Copy{tile, box->region, store->atomic}});
    *store = {tile.buffer, box->within, store->value};
  }

  Kernel& kernel_;
  Stmt stmt_;
  Names inner_names_;
  Substitution sums_;  ///< The loop's lets that only add up names.
  Block before_;
  Block after_;
};

}  // namespace

void stage_accesses(Kernel& kernel, Context& /*context*/) {
  replace_all<Parallel>(kernel.body,
                        [&](Stmt stmt) { return Stager(kernel, std::move(stmt)).run(); });
}

}  // namespace tlt::cpu
