#include <algorithm>
#include <utility>

#include "passes/meaning/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

Layout with_warps(const Layout& layout, int64_t lanes) {
  std::vector<Digits> dimensions(layout.rank());
  for (int i = 0; i < layout.rank(); ++i) {
    for (const auto& [axis, extent, stride] : layout.digits(i)) {
      const int64_t low = std::max<int64_t>(lanes / stride, 1);
      const bool splits = axis == Axis::Lane && extent % low == 0 && low * stride % lanes == 0;
      dimensions[i].push_back({axis, splits ? low : extent, stride});
      if (splits) dimensions[i].push_back({Axis::Warp, extent / low, low * stride / lanes});
    }
  }
  return Layout(std::move(dimensions), layout.swizzle());
}

/// Whether each digit's stride passes a test against the span of those below it.
bool all_strides(Axis axis, const Layout& layout, bool (*fits)(int64_t stride, int64_t span)) {
  int64_t span = 1;
  for (const Digit& digit : digits_on(axis, layout)) {
    if (!fits(digit.stride, span)) return false;
    span = digit.stride * digit.extent;
  }
  return true;
}

std::string fragment_objection(const Layout& layout, int64_t lanes, int64_t warps) {
  const auto nested = [](int64_t stride, int64_t span) { return stride % span == 0; };
  if (layout.size(Axis::Offset) > 1 || layout.swizzle().phases > 1)
    return "it is one for shared memory";
  if (layout.size(Axis::Warp) > warps) return "the block has too few threads";
  const bool in_lanes = std::ranges::all_of(digits_on(Axis::Lane, layout), [&](const Digit& digit) {
    return lanes % (digit.extent * digit.stride) == 0;
  });
  if (!in_lanes) return cat("its threads do not divide into warps of ", lanes);
  const bool distinct = all_strides(Axis::Lane, layout, nested) &&
                        all_strides(Axis::Warp, layout, nested) &&
                        all_strides(Axis::Register, layout,
                                    [](int64_t stride, int64_t span) { return stride == span; });
  return distinct ? "" : "its places overlap, or leave registers empty";
}

std::string shared_objection(const Layout& layout) {
  for (const Axis axis : {Axis::Register, Axis::Lane, Axis::Warp}) {
    if (layout.size(axis) > 1) return "it is one for a fragment";
  }
  const auto [unit, period, phases] = layout.swizzle();
  const bool permutes =
      phases == 1 || (is_power_of_two(unit) && is_power_of_two(period) && is_power_of_two(phases) &&
                      unit * phases <= period && layout.size(Axis::Offset) % (unit * phases) == 0);
  return permutes && all_strides(Axis::Offset, layout,
                                 [](int64_t stride, int64_t span) { return stride >= span; })
             ? ""
             : "its places overlap";
}

}  // namespace

void accept_layouts(Kernel& kernel, Context& context) {
  const int lanes = context.target.lanes;
  const auto accept = [&](std::optional<Layout>& layout, Space space, const Location& location) {
    if (context.target.platform == Platform::Cpu || space == Space::Local) layout.reset();
    if (!layout) return;
    layout = with_warps(*layout, lanes);
    const std::string objection =
        space == Space::Shared
            ? shared_objection(*layout)
            : fragment_objection(*layout, lanes, ceil_div(kernel.thread_count(), lanes));
    if (objection.empty()) return;
    context.note(location, "declined the layout ", *layout, ": ", objection);
    layout.reset();
  };
  for (Buffer& buffer : kernel.buffers) accept(buffer.layout, buffer.space, buffer.location);
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* loop = stmt.as<Parallel>()) accept(loop->layout, Space::Fragment, stmt.location);
  });
}

}  // namespace tlt
