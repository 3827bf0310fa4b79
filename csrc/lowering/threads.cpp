#include "lowering/threads.h"

#include <algorithm>
#include <utility>

namespace tlt {
namespace {

/// The part of an element's index that a position on one axis gives.
Exprs index_from(Axis axis, const Layout& layout, const Expr& position) {
  Exprs index;
  for (int dimension = 0; dimension < layout.rank(); ++dimension) {
    Expr sum = 0;
    int64_t weight = 1;
    for (const Digit& digit : layout.digits(dimension)) {
      if (digit.axis == axis) sum = sum + position / digit.stride % digit.extent * weight;
      weight *= digit.extent;
    }
    index.push_back(sum);
  }
  return index;
}

/// Whether adding the parts of an index never carries from one of the shared tile's digits into
/// the next, so that their offsets add too.
bool parts_add(const Digits& shared, const Range& range, const Digits& fragment) {
  int64_t boundary = 1;
  for (size_t i = 0; i + 1 < shared.size(); ++i) {
    boundary *= shared[i].extent;
    int64_t low = 1;
    for (const Digit& digit : fragment) {
      const int64_t high = low * digit.extent;
      const bool splits = boundary % low == 0 && (high % boundary == 0 || boundary % high == 0);
      if (low % boundary != 0 && !splits) return false;
      low = high;
    }
    if (!range.start.is_multiple_of(std::min(boundary, low))) return false;
  }
  return true;
}

}  // namespace

Exprs SplitIndex::sum() const {
  Exprs whole;
  for (size_t i = 0; i < thread.size(); ++i) whole.push_back(thread[i] + constant[i]);
  return whole;
}

SplitIndex SplitIndex::within(const Region& region) const {
  SplitIndex result;
  size_t next = 0;
  for (const auto& [start, extent, end] : region.ranges) {
    result.thread.push_back(extent ? thread[next] : 0);
    result.constant.push_back(extent ? constant[next++] : 0);
    Expr& part = (start.constant() ? result.constant : result.thread).back();
    part = start + part;
  }
  return result;
}

Expr position_on(Axis axis, const Layout& layout, const Exprs& index) {
  Expr position = 0;
  for (int dimension = 0; dimension < layout.rank(); ++dimension) {
    const Digits& digits = layout.digits(dimension);
    int64_t weight = 1;
    for (const Digit& digit : digits) {
      const Expr above = cast(index[dimension], DType::Int32) / weight;
      if (digit.axis == axis)
        position =
            position + (&digit == &digits.back() ? above : above % digit.extent) * digit.stride;
      weight *= digit.extent;
    }
  }
  return position;
}

Expr swizzled(const Expr& offset, const Swizzle& swizzle) {
  return offset ^ (offset / swizzle.period % swizzle.phases * swizzle.unit);
}

Threads::Threads(Kernel& kernel, const Target& target)
    : kernel(kernel),
      target(target),
      lane{kernel.fresh_name("lane"),
           call("lane_index", {}, {}, DType::Int32, Facts::below(target.lanes))},
      warp{kernel.fresh_name("warp"), {}},
      warps(kernel.thread_count() / target.lanes),
      barrier{evaluate("sync_block")} {
  warp.value = call("warp_index", {}, {}, DType::Int32, Facts::below(warps));
}

SplitIndex Threads::index_of(const Layout& layout, const Expr& register_index) const {
  const SplitIndex threads{index_from(Axis::Warp, layout, warp.variable()),
                           index_from(Axis::Lane, layout, lane.variable())};
  return {threads.sum(), index_from(Axis::Register, layout, register_index)};
}

Expr Threads::is_first_replica(const Layout& layout) const {
  Expr first = boolean(true);
  const auto look_at = [&](Axis axis, const Expr& position, int64_t size) {
    for (const Digit& digit : replica_digits(layout, axis, size)) {
      first = both(first, equal(position / digit.stride % digit.extent, 0));
    }
  };
  look_at(Axis::Warp, warp.variable(), warps);
  look_at(Axis::Lane, lane.variable(), target.lanes);
  return first;
}

Expr Threads::is_inside(const Exprs& index, const std::vector<int64_t>& shape) {
  Expr inside = boolean(true);
  for (size_t i = 0; i < shape.size(); ++i) inside = both(inside, less(index[i], shape[i]));
  return inside;
}

Expr Threads::register_of(const Layout& fragment, const Layout& walked,
                          const Expr& register_index) {
  if (fragment == walked) return register_index;
  return position_on(Axis::Register, fragment, index_from(Axis::Register, walked, register_index));
}

Expr Threads::shared_address(const Buffer& tile, const Exprs& index) {
  return address(tile.name,
                 swizzled(position_on(Axis::Offset, *tile.layout, index), tile.layout->swizzle()));
}

Expr Threads::shared_address(const Buffer& tile, const Region& region, const Layout& fragment,
                             const SplitIndex& index) {
  const Layout& layout = *tile.layout;
  const SplitIndex parts = index.within(region);
  const std::vector<int> dimensions = region.dimensions();
  for (int i = 0; i < fragment.rank(); ++i) {
    if (!parts_add(layout.digits(dimensions[i]), region.ranges[dimensions[i]],
                   fragment.digits(i))) {
      return shared_address(tile, parts.sum());
    }
  }
  // The swizzle repeats every `span`, so multiples of that are added after it, as an immediate.
  const Expr constant = position_on(Axis::Offset, layout, parts.constant);
  const int64_t span = layout.swizzle().span();
  const Expr low = position_on(Axis::Offset, layout, parts.thread) + constant % span;
  return address(tile.name, swizzled(low, layout.swizzle()) + constant / span * span);
}

Block Threads::unrolled(const std::string& hint, int64_t count,
                        const std::function<Block(const Expr&)>& body) {
  For loop{kernel.fresh_name(hint), 0, count, For::Kind::Unrolled};
  loop.body = body(count == 1 ? 0 : loop.variable());
  if (count == 1 && declared_names(loop.body).empty()) return loop.body;
  return {{std::move(loop)}};
}

const Buffer& Threads::add_registers(const std::string& hint, DType dtype, int64_t count) {
  return kernel.add_buffer(hint, Space::Local, dtype, {count});
}

}  // namespace tlt
