#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "passes/layouts/gemm_plans.h"
#include "passes/layouts/join_loops.h"
#include "passes/layouts/passes.h"
#include "passes/layouts/reshapes.h"
#include "passes/layouts/tile_loops.h"
#include "passes/layouts/widen_loops.h"
#include "passes/meaning/share_scalars.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

/// Has a statement use `stand_in` for `region`, with the copies in and out that its effects need.
Block with_stand_in(Stmt stmt, const Region& region, const Buffer& stand_in) {
  for (Region* each : regions_of(stmt)) {
    if (*each == region) *each = stand_in.whole();
  }
  const Effects effects = own_effects(stmt);
  Block block;
  if (effects.reads.contains(stand_in.name)) block.push_back({Copy{region, stand_in.whole()}});
  block.push_back(std::move(stmt));
  if (effects.writes.contains(stand_in.name)) block.push_back({Copy{stand_in.whole(), region}});
  return block;
}

class Regularizer {
 public:
  Regularizer(Kernel& kernel, Context& context) : kernel_(kernel), context_(context) {}

  void run() {
    rewrite(kernel_.body, [&](Stmt stmt) { return write_out_pieces(std::move(stmt)); });
    rewrite(kernel_.body,
            [&](Stmt stmt) -> Block { return {join_loops(std::move(stmt), kernel_, context_)}; });
    share_fixed_elements(kernel_.body, kernel_);
    do {
      rewrite(kernel_.body, [&](Stmt stmt) { return split_slice_copy(std::move(stmt)); });
      rewrite(kernel_.body, [&](Stmt stmt) { return stage_operands(std::move(stmt)); });
      rewrite(kernel_.body, [&](Stmt stmt) -> Block { return {expand(std::move(stmt))}; });
    } while (share_scalar_fragments(kernel_.body, kernel_, context_));
    rewrite(kernel_.body, [&](Stmt stmt) { return reshape_operands(std::move(stmt), kernel_); });
    rewrite(kernel_.body, [&](Stmt stmt) {
      return spill_irregular(widen_loop(std::move(stmt), kernel_, context_));
    });
  }

 private:
  [[nodiscard]] bool is_whole_fragment(const Region& region) const {
    const Buffer& buffer = kernel_.buffer(region.buffer);
    return buffer.space == Space::Fragment && buffer.whole() == region;
  }

  /// Unrolls a loop that loads a tile in pieces, such as pages: later passes expect plain copies.
  Block write_out_pieces(Stmt stmt) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != For::Kind::Unrolled || !loop->start.constant() ||
        !loop->end.constant() || loop->body.empty() ||
        !kernel_.copy_between(loop->body.back(), Space::Global, Space::Shared) ||
        !std::all_of(loop->body.begin(), loop->body.end() - 1,
                     [](const Stmt& inner) { return inner.as<Let>() != nullptr; })) {
      return {std::move(stmt)};
    }
    Block pieces;
    for (int64_t index = loop->start->integer; index < loop->end->integer; ++index) {
      Substitution values{{loop->name, index}};
      for (const Stmt& inner : loop->body) {
        Stmt instance = substitute({inner}, values)[0];
        if (auto* let = instance.as<Let>()) {
          const std::string name = std::exchange(let->name, kernel_.fresh_name(let->name));
          values[name] = let->value.constant() ? let->value : let->variable();
        }
        pieces.push_back(std::move(instance));
      }
    }
    return pieces;
  }

  /// A slice that moves between fragments crosses threads, so it alone goes through shared memory.
  Block split_slice_copy(Stmt stmt) {
    const Copy* copy = kernel_.copy_between(stmt, Space::Fragment, Space::Fragment);
    if (copy == nullptr || copy->source.shape().empty()) return {std::move(stmt)};
    const Buffer& from = kernel_.buffer(copy->source.buffer);
    const Buffer& to = kernel_.buffer(copy->target.buffer);
    const int64_t moved = product(copy->source.shape());
    const bool stays = copy->source.ranges == copy->target.ranges && from.sizes == to.sizes;
    if (stays || moved == std::max(from.elements(), to.elements())) return {std::move(stmt)};
    Buffer& slice = kernel_.add_buffer_like(copy->source, "_slice", Space::Shared);
    slice.transient = true;
    Copy onward = *copy;
    onward.source = slice.whole();
    return {{Copy{copy->source, slice.whole()}}, {std::move(onward)}};
  }

  Block stage_operands(Stmt stmt) {
    const auto in_fragment = [&](const Region& region, DType dtype) {
      const Buffer& stand_in =
          kernel_.add_buffer(region.buffer + "_held", Space::Fragment, dtype, region.shape());
      Block staged = with_stand_in(stmt, region, stand_in);
      rewrite(staged, [&](Stmt part) { return stage_operands(std::move(part)); });
      return staged;
    };
    if (const auto* reduce = stmt.as<Reduce>()) {
      for (const Region& region : {reduce->source, reduce->result}) {
        if (!is_whole_fragment(region)) return in_fragment(region, kernel_.dtype(region));
      }
    }
    if (auto* gemm = stmt.as<Gemm>()) {
      for (Region* operand : {&gemm->a, &gemm->b}) {
        if (operand->buffer != gemm->c.buffer) continue;
        const Region aside = kernel_.add_buffer_like(*operand, "_before", Space::Shared).whole();
        const Stmt copy{Copy{std::exchange(*operand, aside), aside}};
        return joined({{copy}, stage_operands(std::move(stmt))});
      }
      const DType sum = accumulator_for(kernel_.dtype(gemm->a));
      if (!is_whole_fragment(gemm->c) || kernel_.dtype(gemm->c) != sum)
        return in_fragment(gemm->c, sum);
    }
    return {std::move(stmt)};
  }

  /// Turns what needs no vector access into a loop.
  Stmt expand(Stmt stmt) {
    const auto is_local = [&](const Region& region) {
      return kernel_.space(region) == Space::Local;
    };
    const auto spread = [](bool serial) { return serial ? Spread::Serial : Spread::Parallel; };
    if (const auto* fill = stmt.as<Fill>())
      return loop_of(kernel_, *fill, spread(is_local(fill->target)));
    if (const auto* gemm = stmt.as<Gemm>(); gemm != nullptr && !gemm->plan) {
      const std::string objection = matrix_objection(*gemm, kernel_, context_.target);
      if (objection.empty()) return stmt;
      context_.note(stmt.location, "declined matrix instructions: ", objection);
      return loop_of(kernel_, *gemm);
    }
    if (const auto* copy = stmt.as<Copy>()) {
      const auto is_memory = [&](const Region& region) {
        return kernel_.space(region) <= Space::Shared;
      };
      const bool serial = is_local(copy->source) || is_local(copy->target);
      const bool moves_memory = (is_memory(copy->source) &&
                                 (is_memory(copy->target) || is_whole_fragment(copy->target))) ||
                                (is_memory(copy->target) && is_whole_fragment(copy->source));
      if (!moves_memory || copy->target.shape().empty())
        return loop_of(kernel_, *copy, spread(serial));
    }
    return stmt;
  }

  Block spill_irregular(Stmt stmt) {
    Names irregular;
    if (const auto* loop = stmt.as<Parallel>()) {
      for (const auto& [name, use] : fragment_uses(*loop, kernel_)) {
        if (!use.dimensions) irregular.insert(name);
      }
    }
    for (const Region* region : regions_of(stmt)) {
      if (kernel_.space(*region) == Space::Fragment && !is_whole_fragment(*region)) {
        irregular.insert(region->buffer);
      }
    }
    Block before;
    Block after;
    for (const std::string& name : irregular) {
      context_.note(stmt.location, "`", name,
                    "` goes through shared memory: its indices are irregular");
      spill(stmt, name, kernel_, before, after);
    }
    return joined({before, {stmt}, after});
  }

  Kernel& kernel_;
  Context& context_;
};

}  // namespace

void regularize(Kernel& kernel, Context& context) {
  const Target& target = context.target;
  require(kernel.thread_count() <= target.max_threads, kernel.location, "threads is ",
          kernel.thread_count(), "; ", target.name, " has at most ", target.max_threads,
          " in a block. Use fewer.");
  kernel.threads = round_up(kernel.thread_count(), target.lanes);
  Regularizer(kernel, context).run();
}

}  // namespace tlt
