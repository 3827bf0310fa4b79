#include <algorithm>
#include <utility>

#include "analysis/vectors.h"
#include "passes/layouts/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// What one copy may hold in each thread.
constexpr int64_t kMostCopyRegisters = 32;

Block stage(Kernel& kernel, Copy copy, const Context& context) {
  const Buffer& source = kernel.buffer(copy.source.buffer);
  const std::vector<int64_t> shape = copy.source.shape();
  const int element = size_in_bytes(source.dtype());
  const Run run = source.space == Space::Global
                      ? global_run(source, copy.source)
                      : Run{static_cast<int>(shape.size()) - 1, 16 / element};

  // A load takes a whole register, however narrow it is.
  const int64_t bytes = std::max<int64_t>(element, 4 / run.width) * product(shape);
  const int cut = shape.size() > 1 && run.dimension == 0 ? 1 : 0;
  // This load will probably go by cp.async, which needs no registers.
  const bool fills_tile =
      kernel.space(copy.target) == Space::Shared && kernel.dtype(copy.target) == source.dtype();
  const Target& target = context.target;
  const bool streams = target.async_copies &&
                       (!target.tensor_copies || (context.options.adapts && fills_tile)) &&
                       source.space == Space::Global && run.width * element == 16;
  const int64_t budget = (streams ? 16 : 4) * kMostCopyRegisters * kernel.thread_count();
  int64_t pieces = 1;
  while (pieces < shape[cut] && (bytes > pieces * budget || shape[cut] % pieces != 0)) ++pieces;

  For loop{kernel.fresh_name("piece"), 0, pieces};
  if (pieces > 1) {
    const int64_t extent = shape[cut] / pieces;
    copy.source = copy.source.slice(cut, loop.variable() * extent, extent);
    copy.target = copy.target.slice(cut, loop.variable() * extent, extent);
  }
  const Region staged = kernel
                            .add_buffer(copy.target.buffer + "_staged", Space::Fragment,
                                        source.dtype(), copy.source.shape())
                            .whole();
  loop.body = {{Copy{copy.source, staged}}, {Copy{staged, copy.target, copy.atomic}}};
  return pieces > 1 ? Block{{std::move(loop)}} : std::move(loop.body);
}

}  // namespace

void stage_copies(Kernel& kernel, Context& context) {
  replace_all<Copy>(kernel.body, [&](Stmt stmt) -> Block {
    const auto* copy = stmt.as<Copy>();
    if (kernel.space(copy->source) == Space::Fragment ||
        kernel.space(copy->target) == Space::Fragment || kernel.fills_ring(stmt)) {
      return {std::move(stmt)};
    }
    return stage(kernel, *copy, context);
  });
}

}  // namespace tlt
