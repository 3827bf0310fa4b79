#include <utility>

#include "passes/savings/passes.h"
#include "schedule/passes.h"

namespace tlt {

void split_roles(Kernel& kernel, Context& context) {
  kernel.producer = kernel.body;
  rewrite(kernel.producer, [&](Stmt stmt) -> Block {
    const bool kept = kernel.fills_ring(stmt) || stmt.as<Let>() || stmt.as<If>() || stmt.as<For>();
    return kept ? Block{std::move(stmt)} : Block{};
  });
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    if (!kernel.fills_ring(stmt)) return {std::move(stmt)};
    const Copy& copy = *stmt.as<Copy>();
    const Range& from = copy.source.ranges[copy.source.dimensions()[0]];
    const Range& to = copy.target.ranges[0];
    if (!from.end && !to.start.is(0)) return {};
    const Range rows =
        from.end ? Range{to.start, to.extent, to.start + from.end - from.start} : Range{};
    return {{Handoff{Handoff::Kind::Acquire, copy.target.buffer, rows}}};
  });
  remove_unused(kernel, context);
}

}  // namespace tlt
