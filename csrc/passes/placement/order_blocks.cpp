#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "analysis/dataflow.h"
#include "ir/printer.h"
#include "passes/placement/passes.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

/// A count or a position, which the range analysis could not always show to be non-negative.
constexpr Facts kCount{0, std::numeric_limits<int32_t>::max(), 1};

/// In a band of blocks that take tickets. With fewer they wait for their neighbours, and with more
/// their tiles leave the cache.
constexpr int kWavesWithTickets = 3;

/// 1 if the pipelined loops get longer as the first grid index grows, -1 if shorter, and else 0.
/// Blocks that take tickets must start in the order of that index, as they do under -1.
int trend_of_work(const Kernel& kernel) {
  if (kernel.grid.empty()) return 0;
  if (takes_tickets(kernel)) return -1;
  const Names dependent = variables_following(kernel.body, kernel.grid[0].name);
  int trend = 0;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (const auto* loop = stmt.as<For>(); loop != nullptr && loop->kind == For::Kind::Pipelined) {
      trend += static_cast<int>(mentions(loop->end, dependent)) -
               static_cast<int>(mentions(loop->start, dependent));
    }
  });
  return std::clamp(trend, -1, 1);
}

/// Has the launcher compute a value and pass it as a parameter, which takes no register.
Expr on_host(const Expr& value, DType type = DType::Int32, const Facts& facts = {}) {
  return value.constant() ? cast(value, type) : call("on_host", {value}, {}, type, facts);
}

/// Division by a size takes a GPU over a hundred cycles, at the start of every tile. With a
/// reciprocal from the host it takes five instructions.
struct Divisor {
  Expr value;
  Expr reciprocal{};

  static Divisor of(const Expr& size) {
    const Expr positive = maximum(size, 1);
    return {on_host(positive, DType::Int32, {1, kCount.max, 1}),
            on_host(Expr(UINT32_MAX) / positive, DType::UInt32)};
  }
  static Divisor one_of(const Expr& condition, const Divisor& a, const Divisor& b) {
    return {select(condition, a.value, b.value), select(condition, a.reciprocal, b.reciprocal)};
  }
};

class Orderer {
 public:
  Orderer(Kernel& kernel, Context& context)
      : kernel_(kernel),
        context_(context),
        trend_(kernel.band ? 0 : trend_of_work(kernel)),
        dies_(context.options.groups_by_die ? context.target.dies : 1) {
    for (const Index& index : kernel.grid) {
      if (!extents_.empty()) others_ = others_ * maximum(cast(index.extent, DType::Int32), 0);
      extents_.push_back(maximum(cast(index.extent, DType::Int32), 0));
    }
    tiles_ = extents_.empty() ? others_ : others_ * extents_[0];
  }

  void run() {
    require(tiles_.constant().value_or(0) <= kCount.max, kernel_.location, "the grid has ", tiles_,
            " blocks; the limit is ", kCount.max, ". Give each block more work.");
    Expr blocks = cast(tiles_, DType::Int32);  // A launch checks that they fit.
    const std::string name = kernel_.fresh_name("block");
    if (suits_persistence(kernel_)) {
      // A cluster's blocks take their turns together, so they count as one.
      const Expr places =
          call("processors", {}, {}, DType::Int32, kCount) * context_.options.occupancy;
      const Expr most = maximum(places / kernel_.cluster, 1);
      blocks = minimum(blocks, most) * kernel_.cluster;
      loop_over_tiles(variable(name, DType::Int32, kCount) / kernel_.cluster, most);
    } else {
      if (std::ranges::any_of(kernel_.buffers, [](const Buffer& tile) { return tile.ring > 0; }))
        context_.note(kernel_.location,
                      "declined persistent blocks: their atomic adds would collide");
      assign_indices(grouped_by_die(variable(name, DType::Int32, kCount)), {});
      append(lets_, std::move(kernel_.body));
    }
    kernel_.body = std::move(lets_);
    kernel_.grid = {{name, blocks}};
    kernel_.band.reset();
  }

 private:
  Expr define(const std::string& hint, const Expr& value) {
    if (value->op <= Op::Variable) return value;
    const Let let{kernel_.fresh_name(hint), value};
    lets_.push_back({let});
    return let.variable();
  }

  std::pair<Expr, Expr> divide(const Expr& count, const Divisor& by) {
    const Expr whole = define("count", count);
    if (by.value.constant()) return {whole / by.value, whole % by.value};
    const Expr quotient = define(
        "times", call("quotient", {whole, by.value, by.reciprocal}, {}, DType::Int32, kCount));
    return {quotient, define("rest", maximum(whole - quotient * by.value, 0))};
  }

  /// The hardware deals blocks to dies round-robin. This renumbers them so that a die gets adjacent
  /// tiles, which share operands in its cache. Uneven tiles balance only if it gets whole heads.
  Expr grouped_by_die(const Expr& block) {
    if (dies_ == 1 || extents_.size() < 2) return block;
    context_.note(kernel_.location, "neighbouring blocks share one of ", dies_, " dies");
    const Expr die = define("die", block % dies_);
    const Expr grouped =
        die * on_host(tiles_ / dies_) + minimum(die, on_host(tiles_ % dies_)) + block / dies_;
    const Expr balanced = trend_ == 0 ? boolean(true) : equal(on_host(others_ % dies_), 0);
    return define("position", maximum(select(balanced, grouped, block), 0));
  }

  /// The persistent loop. Equal tiles are dealt round-robin. Uneven ones are dealt in pairs, a long
  /// and a short one of the same head: pairs have equal work, and few heads are in the cache at
  /// once. With too few pairs for that, tiles go longest first, in snake order.
  ///
  /// The trip count is exact, because under a branch that skipped a turn ptxas would not see that a
  /// ring's counter is warp-uniform. Blocks that would have no turn are not launched.
  void loop_over_tiles(const Expr& block, const Expr& block_count) {
    context_.note(kernel_.location, "blocks are persistent",
                  trend_ != 0 ? ", and balance uneven tiles" : "");
    // In each round a block takes one tile, or two uneven ones.
    const int64_t takes = trend_ == 0 ? 1 : 2;
    const Expr round = block_count * takes;
    const Expr pairs = trend_ == 0 ? 0 : minimum(maximum(tiles_ - block_count * 5, 0), 1);
    const Expr first = define("first", block * on_host(pairs + 1));
    const Expr second = block * on_host(pairs * 3 - 1) + on_host(pairs + (1 - pairs) * (round - 1));
    const auto is_left_over = [&](const Expr& place) {
      return cast(less(place, on_host(tiles_ % maximum(round, 1))), DType::Int32);
    };
    const Expr turns = on_host(tiles_ / maximum(round, 1) * takes) + is_left_over(first) +
                       (trend_ == 0 ? 0 : is_left_over(second));
    For loop{kernel_.fresh_name("turn"), 0, turns, For::Kind::Independent};
    Block outside = std::exchange(lets_, {});

    const Expr turn = loop.variable();
    const Expr position =
        turn / takes * on_host(round) + select(equal(turn % takes, 0), first, second);
    assign_indices(define("position", maximum(position, 0)), pairs);
    append(lets_, std::move(kernel_.body));
    loop.body = std::exchange(lets_, std::move(outside));
    lets_.push_back({std::move(loop)});
  }

  /// Defines the grid's indices for the tile at `position`. Persistent blocks have `pairs`: 1 if
  /// uneven tiles go in pairs, and otherwise 0.
  void assign_indices(const Expr& position, const Expr& pairs) {
    Exprs values;
    Expr rest = position;
    if (kernel_.band && extents_.size() >= 2) {
      const auto [plane, within] =
          divide(position, Divisor::of(cast(extents_[0], DType::Int64) * extents_[1]));
      // The blocks that share a cache form a square, whose side shrinks as dies divide them.
      const auto shrink = static_cast<int64_t>(std::sqrt(dies_));
      const int cut = kernel_.band->index;
      values.resize(2);
      std::tie(values[cut], values[1 - cut]) = in_bands(
          within, (kernel_.band->width + (shrink - 1)) / shrink, extents_[cut], extents_[1 - cut]);
      rest = plane;
    } else if (trend_ != 0) {
      Expr rank;  // 0 is the longest.
      std::tie(rest, rank) = uneven(position, pairs);
      values.push_back(maximum(trend_ > 0 ? on_host(extents_[0] - 1) - rank : rank, 0));
    }
    while (values.size() < extents_.size()) {
      Expr index = rest;
      if (values.size() + 1 < extents_.size())
        std::tie(rest, index) = divide(rest, Divisor::of(extents_[values.size()]));
      values.push_back(index);
    }
    for (size_t i = 0; i < values.size(); ++i) {
      lets_.push_back(
          {Let{kernel_.grid[i].name, cast(values[i], kernel_.grid[i].variable()->type)}});
    }
  }

  /// Goes through a table of `across` by `along` in bands of `width`, across each band first.
  std::pair<Expr, Expr> in_bands(const Expr& position, const Expr& width, const Expr& across,
                                 const Expr& along) {
    const Divisor full = Divisor::of(width);
    const auto [band, inside] =
        divide(position, Divisor::of(cast(along, DType::Int64) * minimum(width, across)));
    const Expr first = define("band_start", band * full.value);
    const Expr is_full = define("is_full", at_most(first + full.value, on_host(across)));
    const auto [row, column] =
        divide(inside, Divisor::one_of(is_full, full, Divisor::of(across % width)));
    return {first + column, row};
  }

  /// The heads of about one wave go longest first together, so that few are in the cache at once.
  /// The last band has a wave or more, so that its short tiles fill the gaps of its long ones.
  /// Dies that get whole heads each order their own.
  std::pair<Expr, Expr> longest_first(const Expr& position) {
    const Expr teams = dies_ - minimum(others_ % dies_, 1) * (dies_ - 1);
    const Expr heads = others_ / teams;
    const Expr tiles = maximum(extents_[0], 1);
    const Expr wave = call("processors", {}, {}, DType::Int32, kCount) / teams *
                      (takes_tickets(kernel_) ? kWavesWithTickets : 1);
    const Expr width = maximum(wave / tiles, 1);
    const Expr early = maximum(heads - (wave + tiles - 1) / tiles, 0) / width * width;
    const auto [team, within] =
        dies_ == 1 ? std::pair{Expr(0), position} : divide(position, Divisor::of(heads * tiles));
    const Expr is_early = define("is_early", less(within, on_host(early * tiles)));
    const Expr band = divide(within, Divisor::of(width * tiles)).first;
    const Expr first =
        define("band_start", select(is_early, band * on_host(width), on_host(early)));
    const auto [rank, head] =
        divide(maximum(within - first * on_host(tiles), 0),
               Divisor::one_of(is_early, Divisor::of(width), Divisor::of(heads - early)));
    return {maximum(team * on_host(heads) + first + head, 0), rank};
  }

  /// The tile's place among the other indices, and its rank by length along the first.
  std::pair<Expr, Expr> uneven(const Expr& position, const Expr& pairs) {
    if (!pairs) return longest_first(position);
    const auto [outer, inner] =
        divide(position, Divisor::of(pairs * extents_[0] + (1 - pairs) * others_));
    const Expr paired = equal(on_host(pairs), 1);
    // An odd number of tiles leaves the middle one over. Every other head starts with that, so
    // that two of them make a pair.
    const Expr last = on_host(extents_[0] - 1);
    const Expr turn = define("turn_in_head", select(equal(outer % 2 * on_host(extents_[0] % 2), 0),
                                                    inner, maximum(last - inner, 0)));
    const Expr in_pairs = select(equal(turn % 2, 0), turn / 2, last - turn / 2);
    return {select(paired, outer, inner), select(paired, in_pairs, outer)};
  }

  Kernel& kernel_;
  Context& context_;
  int trend_;
  int dies_;
  Exprs extents_;
  Expr others_ = integer(1, DType::Int64);  ///< The product of all extents but the first.
  Expr tiles_;
  Block lets_;
};

}  // namespace

int64_t waves_of(const Kernel& kernel, const Target& target) {
  constexpr int64_t kMany = INT16_MAX;
  int64_t blocks = 1;
  for (const Index& index : kernel.grid)
    blocks = std::min(blocks * std::clamp<int64_t>(index.extent->facts.max, 1, kMany), kMany);
  return ceil_div(blocks, target.processors);
}

bool takes_tickets(const Kernel& kernel) {
  return std::ranges::any_of(find_all<Copy>(kernel.body),
                             [](const Copy* copy) { return copy->ticket.has_value(); });
}

bool suits_persistence(const Kernel& kernel) {
  return std::ranges::none_of(find_all<Copy>(kernel.body), &Copy::atomic) &&
         std::ranges::none_of(find_all<Store>(kernel.body), &Store::atomic) &&
         std::ranges::any_of(kernel.buffers, [](const Buffer& tile) { return tile.ring > 0; });
}

void order_blocks(Kernel& kernel, Context& context) { Orderer(kernel, context).run(); }

}  // namespace tlt
