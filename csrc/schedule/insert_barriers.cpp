#include <utility>

#include "analysis/dataflow.h"
#include "analysis/divergence.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

/// Whether a statement is a reduction with a barrier of its own.
bool meets_warps(const Stmt& stmt) {
  const auto* reduce = stmt.as<Reduce>();
  return reduce != nullptr && !reduce->scratch.empty() && reduce->scope != Reduce::Scope::Within;
}

class BarrierPlacer {
 public:
  explicit BarrierPlacer(const Kernel& kernel)
      : kernel_(kernel), divergent_(divergent_names(kernel)) {
    for (const Buffer& tile : kernel.buffers) {
      if (tile.space != Space::Shared || tile.ring > 0 || tile.ahead > 0) continue;
      if (tile.alternates) alternating_.insert(tile.name);
      for (const Buffer& other : kernel.buffers) {
        if (other.offset >= 0 && other.offset < tile.offset + tile.bytes() &&
            tile.offset < other.offset + other.bytes()) {
          aliases_[tile.name].insert(other.name);
        }
      }
    }
    // A tensor matters only if one statement's writes can meet another's accesses.
    for (const Buffer& tensor : kernel.signature->tensors) {
      if (is_revisited(tensor, kernel))
        aliases_[tensor.name] = with_aliases({{}, {tensor.name}}, kernel).writes;
    }
  }

  /// `pending` holds the accesses since the last barrier, on entry and on return.
  void place(Block& block, Effects& pending) {
    const Names outside = in_flight_;
    Block result;
    for (Stmt& stmt : block) {
      const bool is_leaf = stmt.as<Parallel>() != nullptr;
      // A barrier in a divergent branch would hang, so the whole branch counts as one statement.
      const bool parts_warps = stmt.as<If>() != nullptr && diverges(stmt, divergent_);
      const Effects effects =
          visible(is_leaf || parts_warps ? effects_of(stmt) : own_effects(stmt));
      if (stmt.as<Barrier>() != nullptr) {
        pending = {};
      } else if (effects.conflicts_with(in_the_way_of(stmt, pending))) {
        result.push_back({Barrier{}, stmt.location});
        pending = {};
      }
      if (meets_warps(stmt))
        std::erase_if(pending.reads, [&](const auto& name) { return !in_flight_.contains(name); });
      const auto* loop = stmt.as<For>();
      if (asynchronous_gemm(stmt) != nullptr ||
          (loop != nullptr && only_accumulates(*loop, kernel_)))
        in_flight_.merge(effects_of(stmt).reads);
      pending.include(effects);
      Effects nothing;  // If its statements must wait for one another, the verifier objects.
      if (!is_leaf) place_inside(stmt, parts_warps ? nothing : pending);
      result.push_back(std::move(stmt));
    }
    block = std::move(result);
    in_flight_ = outside;
  }

 private:
  void place_inside(Stmt& stmt, Effects& pending) {
    const Effects before = pending;
    for (Block* inner : blocks_of(stmt)) {
      Effects inside = before;
      place(*inner, inside);
      if (stmt.as<For>() != nullptr) {  // The next iteration starts from this one's end.
        inside.include(before);
        place(*inner, inside);
      }
      pending.include(inside);
    }
  }

  /// A write to a double-buffered tile goes to the other slot, so it need not wait for reads.
  [[nodiscard]] Effects in_the_way_of(const Stmt& stmt, Effects pending) const {
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && alternating_.contains(copy->target.buffer))
      pending.reads.erase(copy->target.buffer);
    return pending;
  }

  /// The part of the effects that other threads can see.
  [[nodiscard]] Effects visible(const Effects& effects) const {
    Effects result;
    for (const auto& [name, aliases] : aliases_) {
      if (effects.reads.contains(name)) result.reads.insert(name);
      if (effects.writes.contains(name)) result.writes.insert(aliases.begin(), aliases.end());
    }
    return result;
  }

  const Kernel& kernel_;
  Names divergent_;
  std::map<std::string, Names> aliases_;
  Names alternating_;
  /// What gemms of this block and those around it may still be reading. They are waited for before
  /// a barrier, but not before a reduction's own.
  Names in_flight_;
};

}  // namespace

void insert_barriers(Kernel& kernel, Context& /*context*/) {
  Effects pending;
  BarrierPlacer(kernel).place(kernel.body, pending);
}

}  // namespace tlt
