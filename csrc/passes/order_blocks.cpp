#include "passes/order_blocks.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "analysis/dataflow.h"

namespace tlt {
namespace {

/// A count or a position, which the range analysis could not always show to be non-negative.
constexpr Facts kCount{0, std::numeric_limits<int32_t>::max(), 1};

/// Which way the length of the kernel's loops goes with the first grid index: 1, -1, or 0 if it
/// does not depend on it.
int trend_of_work(const Kernel& kernel) {
  if (kernel.grid.empty()) return 0;
  const Names dependent = variables_following(kernel.body, kernel.grid[0].name);
  int trend = 0;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (const auto* loop = stmt.as<For>(); loop != nullptr && loop->kind == For::Kind::Pipelined) {
      trend += static_cast<int>(intersect(names_in(loop->end), dependent)) -
               static_cast<int>(intersect(names_in(loop->start), dependent));
    }
  });
  return std::clamp(trend, -1, 1);
}

class Orderer {
 public:
  Orderer(Kernel& kernel, Context& context)
      : kernel_(kernel), context_(context), trend_(kernel.band ? 0 : trend_of_work(kernel)) {}

  void run() {
    Expr tiles = 1;
    int64_t dimensions = 0;
    Expr on_host = integer(1, DType::Int64);
    for (const Index& index : kernel_.grid) {
      const Expr extent = maximum(cast(index.extent, DType::Int32), 0);
      extents_.push_back(define(cat("tiles_", dimensions++), extent));
      tiles = tiles * extents_.back();
      on_host = on_host * extent;
    }
    tiles_ = define("tiles", tiles);
    const bool persistent = suits_persistence(kernel_);
    // A cluster's blocks take their turns together, so they count as one.
    const int cluster = kernel_.cluster;
    const Expr places =
        call("processors", {}, {}, DType::Int32, kCount) * context_.options.occupancy;
    if (persistent) on_host = minimum(on_host, maximum(places / cluster, 1)) * cluster;
    const Index block{kernel_.fresh_name("block"), cast(on_host, DType::Int32)};
    if (persistent) {
      loop_over_tiles(block.variable() / cluster);
    } else {
      assign_indices(grouped_by_die(block.variable()), boolean(false));
      append(lets_, std::move(kernel_.body));
    }
    kernel_.body = std::move(lets_);
    kernel_.grid = {block};
    kernel_.band.reset();
  }

 private:
  [[nodiscard]] int dies() const {
    return context_.options.groups_by_die ? context_.target.dies : 1;
  }

  Expr define(const std::string& hint, const Expr& value) {
    if (value->op <= Op::Variable) return value;
    const Let let{kernel_.fresh_name(hint), value};
    lets_.push_back({let});
    return let.variable();
  }

  /// Dies take blocks in turn. This gives each a run of neighbouring tiles instead, which share
  /// their operands in its cache. Uneven tiles stay balanced only if each die gets whole heads.
  Expr grouped_by_die(const Expr& block) {
    const int dies = this->dies();
    if (dies == 1 || extents_.size() < 2) return block;
    context_.note(kernel_.location, "neighbouring blocks share one of ", dies, " dies");
    const Expr die = define("die", block % dies);
    const Expr grouped = die * (tiles_ / dies) + minimum(die, tiles_ % dies) + block / dies;
    const Expr balanced = trend_ == 0 ? boolean(true) : equal(tiles_ / extents_[0] % dies, 0);
    return define("position", select(balanced, grouped, block));
  }

  /// Even tiles go round the blocks in turn. Uneven ones go in pairs, a long and a short one of the
  /// same head, whose lengths add up alike and which keep few heads in the cache at once. Where
  /// there are too few pairs to balance, all tiles go longest first, back and forth.
  void loop_over_tiles(const Expr& block) {
    context_.note(kernel_.location, "blocks are persistent",
                  trend_ != 0 ? ", and balance uneven tiles" : "");
    const Expr blocks = define(
        "blocks", call("block_count", {}, {}, DType::Int32, {kernel_.cluster, kCount.max, 1}) /
                      kernel_.cluster);
    const Expr paired = trend_ != 0 ? define("paired", less(blocks * 5, tiles_)) : boolean(false);
    const Expr turns =
        trend_ != 0 ? (tiles_ + blocks * 2 - 1) / (blocks * 2) * 2 : (tiles_ + blocks - 1) / blocks;
    For loop{kernel_.fresh_name("turn"), 0, turns};
    Block outside = std::exchange(lets_, {});

    const Expr turn = loop.variable();
    Expr position = turn * blocks + block;
    if (trend_ != 0) {
      const Expr odd = turn % 2;
      position = select(paired, (turn - odd) * blocks + block * 2 + odd,
                        turn * blocks + select(equal(odd, 1), blocks - 1 - block, block));
    }
    position = define("position", maximum(position, 0));
    loop.body = std::exchange(lets_, {});
    assign_indices(position, paired);
    append(lets_, std::move(kernel_.body));
    loop.body.push_back({If{less(position, tiles_), std::move(lets_)}});
    lets_ = std::move(outside);
    lets_.push_back({std::move(loop)});
  }

  /// Defines the grid's indices for the tile at `position`.
  void assign_indices(const Expr& position, const Expr& paired) {
    Exprs values;
    Expr rest = position;
    if (kernel_.band && extents_.size() >= 2) {
      const Expr area = define("area", extents_[0] * extents_[1]);
      values = banded(define("within", position % area));
      rest = position / area;
    } else if (trend_ != 0) {
      rest = uneven(position, paired, values);
    }
    while (values.size() < extents_.size()) {
      const Expr& extent = extents_[values.size()];
      rest = define("rest", rest);
      values.push_back(values.size() + 1 == extents_.size() ? rest : rest % extent);
      rest = rest / extent;
    }
    for (size_t i = 0; i < values.size(); ++i) {
      lets_.push_back(
          {Let{kernel_.grid[i].name, cast(values[i], kernel_.grid[i].variable()->type)}});
    }
  }

  Exprs banded(const Expr& within) {
    const int cut = kernel_.band->index;
    // The blocks that share a cache form a square, whose side shrinks as dies divide them.
    const auto shrink = static_cast<int64_t>(std::sqrt(dies()));
    const Expr width = (kernel_.band->width + (shrink - 1)) / shrink;
    const Expr full = define("band_tiles", extents_[1 - cut] * width);
    const Expr first = define("band_start", within / full * width);
    const Expr actual = define("band_width", maximum(minimum(width, extents_[cut] - first), 1));
    const Expr inside = define("in_band", within % full);
    Exprs values(2);
    values[cut] = first + inside % actual;
    values[1 - cut] = inside / actual;
    return values;
  }

  /// Sets the first index, and returns the position among the others.
  Expr uneven(const Expr& position, const Expr& paired, Exprs& values) {
    const Expr last = extents_[0] - 1;
    const Expr step = define("step_in_head", position % extents_[0]);
    Expr rank = step;  // 0 is the longest.
    Expr rest = position / extents_[0];
    const Expr heads = define("others", tiles_ / extents_[0]);
    if (paired.is(0) && dies() == 1) {
      // The heads of about one wave go longest first together, so that no long tile starts last.
      const Expr width = define("section", maximum(context_.target.processors / extents_[0], 1));
      const Expr first = define("section_start", rest / width * width);
      const Expr actual = define("section_width", maximum(minimum(width, heads - first), 1));
      const Expr inside = define("in_section", maximum(position - first * extents_[0], 0));
      rank = inside / actual;
      rest = first + inside % actual;
    } else if (!paired.is(0)) {
      rank =
          select(paired, select(equal(step % 2, 0), step / 2, last - step / 2), position / heads);
      rest = select(paired, rest, position % heads);
    }
    values.push_back(maximum(trend_ > 0 ? last - rank : rank, 0));
    return rest;
  }

  Kernel& kernel_;
  Context& context_;
  int trend_;
  Exprs extents_;
  Expr tiles_;
  Block lets_;
};

}  // namespace

// Persistent blocks run in step, so their atomic adds to one tile collide. On an H100 that slows
// attention's backward by 7%.
bool suits_persistence(const Kernel& kernel) {
  bool adds_atomically = false;
  walk(kernel.body, [&](const Stmt& stmt) {
    adds_atomically |= (stmt.as<Copy>() != nullptr && stmt.as<Copy>()->atomic) ||
                       (stmt.as<Store>() != nullptr && stmt.as<Store>()->atomic);
  });
  return !adds_atomically &&
         std::ranges::any_of(kernel.buffers, [](const Buffer& tile) { return tile.ring > 0; });
}

void order_blocks(Kernel& kernel, Context& context) { Orderer(kernel, context).run(); }

}  // namespace tlt
