#include <algorithm>

#include "backends/hip/order/touches.h"
#include "backends/hip/passes.h"
#include "ir/visit.h"

namespace tlt {
namespace {

/// Whether the statement is, or holds, a rolled loop that multiplies.
bool has_steps(const Stmt& stmt) {
  return std::ranges::any_of(find_all<For>(stmt), [](const For* loop) {
    bool multiplies = false;
    walk(loop->body, [&](const Stmt& inner) { multiplies |= is_mfma(inner); });
    return multiplies && loop->kind != For::Kind::Unrolled;
  });
}

Block with_fresh_lane(Block block, const Let& lane, Kernel& kernel) {
  const Expr old = lane.variable();
  const Let fresh{kernel.fresh_name(lane.name),
                  call("schedule_fresh_lane", {old}, {}, old->type, old->facts)};
  return joined({{{fresh}}, substitute(std::move(block), {{lane.name, fresh.variable()}})});
}

}  // namespace

void refresh_lanes(Kernel& kernel, Context& context) {
  if (context.options.margin == 0) return;
  const auto lets = find_all<Let>(kernel.body);
  const auto found =
      std::ranges::find(lets, "lane_index", [](const Let* let) { return let->value->name; });
  if (found == lets.end()) return;
  const Let lane = **found;
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind == For::Kind::Unrolled) return {std::move(stmt)};
    Block& body = loop->body;
    const auto end = std::find_if(body.rbegin(), body.rend(), has_steps).base();
    if (end != body.begin()) {
      body = joined({with_fresh_lane({body.begin(), end}, lane, kernel),
                     with_fresh_lane({end, body.end()}, lane, kernel)});
    }
    return {std::move(stmt)};
  });
}

}  // namespace tlt
