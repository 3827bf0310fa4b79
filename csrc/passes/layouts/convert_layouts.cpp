#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "passes/layouts/gemm_plans.h"
#include "passes/layouts/passes.h"
#include "passes/layouts/reshapes.h"
#include "passes/layouts/tile_loops.h"
#include "passes/meaning/share_scalars.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// Passes a fragment through shared memory, `rows` of its first dimension at a time.
Block exchange_in_pieces(Kernel& kernel, const Buffer& from, const Buffer& to, int64_t rows) {
  std::vector<int64_t> shape = from.shape();
  For pieces{kernel.fresh_name("piece"), 0, ceil_div(std::exchange(shape[0], rows), rows)};
  Buffer& tile = kernel.add_buffer(from.name + "_exchange", Space::Shared, from.dtype(), shape);
  tile.transient = true;
  const std::string& shared = tile.name;
  for (const Buffer* side : {&from, &to}) {
    Stmt loop = loop_over(kernel, from.shape(), Spread::Parallel, [&](const Exprs& at) {
      Exprs within = at;
      within[0] = at[0] % rows;
      const Store store = side == &from ? Store{shared, within, load(from.name, from.dtype(), at)}
                                        : Store{to.name, at, load(shared, from.dtype(), within)};
      return when(equal(at[0] / rows, pieces.variable()), {{store}});
    });
    loop.as<Parallel>()->layout = side->layout;
    pieces.body.push_back(std::move(loop));
  }
  return {{std::move(pieces)}};
}

int64_t pieces_for(const Buffer& fragment, const Target& target) {
  return ceil_div(fragment.dense_bytes(), target.shared_bytes / 4);
}

Block conversion(Kernel& kernel, const Buffer& from, const Buffer& to, const Target& target) {
  if (from.layout->same_threads(*to.layout)) {
    Stmt renumber = loop_of(kernel, Copy{from.whole(), to.whole()}, Spread::Parallel);
    renumber.as<Parallel>()->layout = to.layout;
    return {std::move(renumber)};
  }
  const int64_t pieces = pieces_for(from, target);
  if (pieces > 1) return exchange_in_pieces(kernel, from, to, ceil_div(from.shape()[0], pieces));
  const Region shared = kernel.add_buffer_like(from.whole(), "_exchange", Space::Shared).whole();
  return {{Copy{from.whole(), shared}}, {Copy{shared, to.whole()}}};
}

void give_scratch(Reduce& reduce, Kernel& kernel) {
  const Buffer& source = kernel.buffer(reduce.source.buffer);
  int64_t warps = 1;
  for (const Digit& digit : source.layout->digits(reduce.dimension)) {
    if (digit.axis == Axis::Warp) warps *= digit.extent;
  }
  if (warps == 1) return;
  // One value for each warp and each element of the result, its padding included.
  std::vector<int64_t> shape{warps};
  const Layout result = reduced_layout(reduce, kernel);
  for (int i = 0; i < result.rank(); ++i) shape.push_back(result.extent(i));
  const DType dtype = combine(reduce.kind, zero(source.dtype()), zero(source.dtype()))->type;
  reduce.scratch =
      kernel.add_buffer(reduce.result.buffer + "_scratch", Space::Shared, dtype, shape).name;
}

/// Whether threads that run the same iteration could get different values. Only the first of them
/// writes memory, so the others may load its new value, and do not get its atomics' results.
bool replicas_may_differ(const Parallel& loop, const Kernel& kernel, const Context& context) {
  if (replica_digits(*loop.layout, Axis::Warp, context.warps(kernel)).empty() &&
      replica_digits(*loop.layout, Axis::Lane, context.target.lanes).empty())
    return false;
  const Effects effects = with_aliases(effects_of(loop.body), kernel);
  return std::ranges::any_of(effects.writes, [&](const std::string& name) {
    return kernel.buffer(name).space <= Space::Shared && effects.reads.contains(name);
  });
}

Block convert_operands(Stmt stmt, Kernel& kernel, Context& context) {
  Block before;
  Block after;
  const auto converted = [&](const std::string& name, const Layout& layout, bool read,
                             bool written) {
    const Buffer& original = kernel.buffer(name);
    context.note(stmt.location, "converted `", name, "` from ", *original.layout, " to ", layout);
    const Buffer& copy = kernel.add_buffer(name + "_converted", Space::Fragment, original.dtype(),
                                           original.shape(), layout);
    if (read) append(before, conversion(kernel, original, copy, context.target));
    if (written) append(after, conversion(kernel, copy, original, context.target));
    return copy.name;
  };

  if (const auto* loop = stmt.as<Parallel>()) {
    const bool first_replica_decides = replicas_may_differ(*loop, kernel, context);
    for (const auto& [name, use] : fragment_uses(*loop, kernel)) {
      if (use.written && first_replica_decides) {
        context.note(stmt.location, "`", name,
                     "` goes through shared memory: its loop updates memory that it reads");
        spill(stmt, name, kernel, before, after);
        continue;
      }
      const Layout needed = loop->layout->select(*use.dimensions);
      if (kernel.buffer(name).layout->same_threads(needed)) continue;
      rename_buffer(stmt, name, converted(name, needed, true, use.written));
    }
  } else if (auto* copy = stmt.as<Copy>(); copy != nullptr && is_reshape(*copy, kernel)) {
    const Buffer& from = kernel.buffer(copy->source.buffer);
    const Buffer& to = kernel.buffer(copy->target.buffer);
    const std::optional<Layout> needed = reshaped_layout(from, to);
    if (!needed) {
      context.note(stmt.location, "`", from.name, "` changes its shape in shared memory");
      return reshape_through_shared(from, to, kernel);
    }
    if (needed != to.layout) {
      copy->target.buffer = converted(to.name, *needed, false, true);
      kernel.own_buffer(copy->target.buffer).transient = true;
    }
  } else if (auto* reduce = stmt.as<Reduce>()) {
    const Layout needed = reduced_layout(*reduce, kernel);
    if (!kernel.buffer(reduce->result.buffer).layout->same_threads(needed)) {
      reduce->result.buffer = converted(reduce->result.buffer, needed, reduce->accumulate, true);
    }
    give_scratch(*reduce, kernel);
  } else if (auto* gemm = stmt.as<Gemm>()) {
    const GemmLayouts layouts = gemm_layouts(*gemm, *gemm->plan, context.target);
    const auto settle = [&](Region& operand, const Layout& needed, bool read, bool written) {
      const Buffer& buffer = kernel.buffer(operand.buffer);
      if (buffer.space != Space::Fragment || buffer.layout == needed) return;
      // Where several lanes need an element, each loads it when its slice is due.
      const bool is_repeated = instruction_of(*gemm->plan, context.target).doubles_operands ||
                               repeats_operands(buffer.dtype(), context.target);
      if (!written && !buffer.layout->same_threads(needed) &&
          pieces_for(buffer, context.target) == 1 && is_repeated) {
        context.note(stmt.location, "converted `", buffer.name, "` by way of shared memory");
        operand = kernel.add_buffer_like(operand, "_exchange", Space::Shared).whole();
        return before.push_back({Copy{buffer.whole(), operand}});
      }
      operand.buffer = converted(buffer.name, needed, read, written);
    };
    settle(gemm->a, layouts.a, true, false);
    settle(gemm->b, layouts.b, true, false);
    settle(gemm->c, layouts.c, !gemm->clear, true);
  }
  return joined({before, {stmt}, after});
}

}  // namespace

void convert_layouts(Kernel& kernel, Context& context) {
  rewrite(kernel.body,
          [&](Stmt stmt) { return convert_operands(std::move(stmt), kernel, context); });
}

}  // namespace tlt
