#include "backends/cpu/passes.h"

namespace tlt::cpu {

void flatten_grid(Kernel& kernel, Context& context) {
  if (kernel.band) context.note(kernel.location, "no bands: tasks are handed out in grid order");
  Expr tasks = integer(1, DType::Int64);
  for (const Index& index : kernel.grid) tasks = tasks * maximum(index.extent, 0);
  const Index task{kernel.fresh_name("task"), tasks};

  Block body;
  Expr rest = task.variable();
  for (const Index& index : kernel.grid) {
    const Expr extent = maximum(index.extent, 1);
    const Expr value = &index == &kernel.grid.back() ? rest : rest % extent;
    body.push_back({Let{index.name, cast(value, index.variable()->type)}});
    rest = rest / extent;
  }
  kernel.body = joined({body, kernel.body});
  kernel.grid = {task};
  kernel.band.reset();
}

}  // namespace tlt::cpu
