#include "passes/convert_layouts.h"

#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "passes/gemm_plans.h"
#include "passes/infer_layouts.h"
#include "passes/tile_loops.h"

namespace tlt {
namespace {

Block conversion(Kernel& kernel, const Buffer& from, const Buffer& to) {
  if (from.layout->same_threads(*to.layout)) {
    Stmt renumber = loop_of(kernel, Copy{from.whole(), to.whole()}, Spread::Parallel);
    renumber.as<Parallel>()->layout = to.layout;
    return {std::move(renumber)};
  }
  const Region shared =
      kernel.add_buffer(from.name + "_exchange", Space::Shared, from.dtype(), from.shape()).whole();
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

Block convert_operands(Stmt stmt, Kernel& kernel, Context& context) {
  Block before;
  Block after;
  // Returns the name of a fragment that holds `name`'s values in that layout.
  const auto converted = [&](const std::string& name, const Layout& layout, bool read,
                             bool written) {
    const Buffer& original = kernel.buffer(name);
    context.note(stmt.location, "converted `", name, "` from ", *original.layout, " to ", layout);
    const Buffer& copy = kernel.add_buffer(name + "_converted", Space::Fragment, original.dtype(),
                                           original.shape(), layout);
    if (read) append(before, conversion(kernel, original, copy));
    if (written) append(after, conversion(kernel, copy, original));
    return copy.name;
  };

  if (const auto* loop = stmt.as<Parallel>()) {
    for (const auto& [name, use] : fragment_uses(*loop, kernel)) {
      const Layout needed = loop->layout->select(*use.dimensions);
      if (kernel.buffer(name).layout->same_threads(needed)) continue;
      rename_buffer(stmt, name, converted(name, needed, true, use.written));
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
      operand.buffer = converted(buffer.name, needed, read, written);
    };
    settle(gemm->a, layouts.a, true, false);
    settle(gemm->b, layouts.b, true, false);
    settle(gemm->c, layouts.c, !gemm->clear, true);
  }
  before.push_back(std::move(stmt));
  append(before, std::move(after));
  return before;
}

}  // namespace

void convert_layouts(Kernel& kernel, Context& context) {
  rewrite(kernel.body,
          [&](Stmt stmt) { return convert_operands(std::move(stmt), kernel, context); });
}

}  // namespace tlt
