#include <utility>

#include "passes/layouts/gemm_plans.h"
#include "passes/layouts/passes.h"

namespace tlt {
namespace {

class Slicer {
 public:
  Slicer(Kernel& kernel, const Region& operand, const Layout& layout, int k_dimension, int64_t step)
      : operand_(operand), k_dimension_(k_dimension), step_(step) {
    if (kernel.space(operand) == Space::Fragment) return;
    const std::vector<int64_t> shape = operand.slice(k_dimension, 0, step).shape();
    loaded_ = kernel
                  .add_buffer(operand.buffer + "_slice", Space::Fragment, kernel.dtype(operand),
                              shape, layout.truncate(k_dimension, step))
                  .whole();
  }

  /// Adds the slice's load to `block`, if it needs one.
  Region slice(int64_t k, Block& block) const {
    Region part = operand_.slice(k_dimension_, k, step_);
    if (!loaded_) return part;
    block.push_back({Copy{std::move(part), *loaded_}});
    return *loaded_;
  }

 private:
  Region operand_;
  int k_dimension_;
  int64_t step_;
  std::optional<Region> loaded_;
};

Block slices_of(const Gemm& gemm, Kernel& kernel, const Target& target) {
  GemmLayouts layouts = gemm_layouts(gemm, *gemm.plan, target);
  // In a plain GEMM loop, the scheduler overlaps the last slice with the refill of shared memory.
  // To last that long, a slice takes at least as much of k as the instruction has columns.
  const MatrixInstruction& row = instruction_of(*gemm.plan, target);
  const int64_t deep = row.n();
  if (kernel.space(gemm.a) == Space::Shared && !gemm.clear && gemm.k() % deep == 0)
    layouts.k_step = std::max(layouts.k_step, deep);
  const Slicer a(kernel, gemm.a, as_issued(layouts.a, row), gemm.k_of_a(), layouts.k_step);
  const Slicer b(kernel, gemm.b, as_issued(layouts.b, row), gemm.k_of_b(), layouts.k_step);
  Block block;
  for (int64_t k = 0; k < gemm.k(); k += layouts.k_step) {
    Gemm slice = gemm;
    slice.a = a.slice(k, block);
    slice.b = b.slice(k, block);
    slice.clear = gemm.clear && k == 0;
    block.push_back({std::move(slice)});
  }
  return block;
}

}  // namespace

void slice_gemms(Kernel& kernel, Context& context) {
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm == nullptr || gemm->plan->asynchronous) return {std::move(stmt)};
    return slices_of(*gemm, kernel, context.target);
  });
}

}  // namespace tlt
