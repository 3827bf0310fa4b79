#include "backends/cpu/sum_in_blocks.h"

#include <utility>

#include "analysis/effects.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

/// Adding a tile to the second sum costs as much as a few values of k, and a step has 16 or more.
constexpr int64_t kStepsInBlock = 64;

/// The float tiles that a loop adds products to, and uses in no other way.
Names plain_sums(const Kernel& kernel, const Stmt& loop) {
  Names sums;
  Effects others = own_effects(loop);
  for (const Stmt& stmt : loop.as<For>()->body) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm != nullptr && !gemm->clear && is_float(kernel.dtype(gemm->c))) {
      sums.insert(gemm->c.buffer);
      others.reads.insert({gemm->a.buffer, gemm->b.buffer});
    } else {
      others.include(effects_of(stmt));
    }
  }
  std::erase_if(sums, [&](const std::string& name) { return others.touches(name); });
  return sums;
}

Stmt add_to(Kernel& kernel, const Region& total, const Region& part) {
  return for_each_element(kernel, total.shape(), [&](const Exprs& at) {
    return store_to(kernel, total, at,
                    element_of(kernel, total, at) + element_of(kernel, part, at));
  });
}

Block in_blocks(Kernel& kernel, Stmt stmt, Context& context) {
  For& loop = *stmt.as<For>();
  const Names sums = plain_sums(kernel, stmt);
  const Expr has_many_steps = less(kStepsInBlock, loop.end - loop.start);
  if (sums.empty() || has_many_steps.is(0)) return {std::move(stmt)};

  const Let is_long{kernel.fresh_name("is_long"), has_many_steps};
  Block before;
  Block between;
  Block after;
  for (const std::string& name : sums) {
    context.note(stmt.location, "`", name, "` is summed in blocks of ", kStepsInBlock, " steps");
    const Buffer& tile = kernel.buffer(name);
    const Region earlier =
        kernel.add_buffer(name + "_earlier", tile.space, tile.dtype(), tile.shape(), tile.layout)
            .whole();
    before.push_back({Fill{earlier, zero(tile.dtype())}});
    between.push_back(add_to(kernel, earlier, tile.whole()));
    between.push_back({Fill{tile.whole(), zero(tile.dtype())}});
    after.push_back(add_to(kernel, tile.whole(), earlier));
  }
  const Expr ends_block = equal(loop.variable() % kStepsInBlock, kStepsInBlock - 1);
  append(loop.body, when(both(is_long.variable(), ends_block), std::move(between)));

  return joined(
      {{Stmt{is_long}}, when(is_long.variable(), before), {stmt}, when(is_long.variable(), after)});
}

}  // namespace

void sum_in_blocks(Kernel& kernel, Context& context) {
  replace_all<For>(kernel.body,
                   [&](Stmt stmt) { return in_blocks(kernel, std::move(stmt), context); });
}

}  // namespace tlt::cpu
