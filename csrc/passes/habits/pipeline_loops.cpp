#include <algorithm>

#include "ir/visit.h"
#include "passes/habits/passes.h"
#include "passes/placement/passes.h"

namespace tlt {

void pipeline_loops(Kernel& kernel, Context& context) {
  int64_t spare = spare_shared_bytes(kernel, context);
  const auto loaded_bytes = [&](const For& loop) {
    int64_t bytes = 0;
    walk(loop.body, [&](const Stmt& stmt) {
      if (const Copy* copy = kernel.copy_between(stmt, Space::Global, Space::Shared))
        bytes += kernel.buffer(copy->target.buffer).dense_bytes();
    });
    return bytes;
  };
  for (const For* loop : find_all<For>(kernel.body)) {
    if (loop->overlaps_steps()) spare -= (loop->stages->integer - 1) * loaded_bytes(*loop);
  }
  update(kernel.body, [&](Stmt& stmt) {
    auto* loop = stmt.as<For>();
    const auto multiplies = [](const Stmt& inner) { return inner.as<Gemm>() != nullptr; };
    if (loop == nullptr || loop->overlaps_steps() || loop->condition ||
        (loop->kind != For::Kind::Serial && loop->kind != For::Kind::Pipelined) ||
        at_most(loop->end, loop->start + 1).is(1) || std::ranges::none_of(loop->body, multiplies) ||
        std::ranges::count(find_all<For>(loop->body), For::Kind::Pipelined, &For::kind) > 0)
      return;
    const int64_t bytes = loaded_bytes(*loop);
    if (bytes == 0 || bytes > spare) return;
    spare -= bytes;
    loop->kind = For::Kind::Pipelined;
    loop->stages = 2;
    context.note(stmt.location, "this loop has two stages, in spare memory");
  });
}

}  // namespace tlt
