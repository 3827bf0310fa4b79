#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "analysis/vectors.h"
#include "passes/layouts/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// How much more a copy counts for each loop around it.
constexpr int64_t kLoopWeight = 16;

struct Traffic {
  const Buffer* fragment;
  Region region;
  bool is_read;
  int64_t weight;
};

void collect(const Block& block, const Kernel& kernel, const Buffer& tile, int64_t weight,
             std::vector<Traffic>& traffic) {
  for (const Stmt& stmt : block) {
    for (const Block* inner : blocks_of(stmt)) {
      const bool repeats = stmt.as<For>() != nullptr && weight < kLoopWeight * kLoopWeight;
      collect(*inner, kernel, tile, repeats ? weight * kLoopWeight : weight, traffic);
    }
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr || (copy->source.buffer != tile.name && copy->target.buffer != tile.name))
      continue;
    const bool is_read = copy->source.buffer == tile.name;
    const Buffer* fragment = &kernel.buffer((is_read ? copy->target : copy->source).buffer);
    const auto known = std::ranges::find_if(traffic, [&](const Traffic& each) {
      return each.fragment == fragment && each.is_read == is_read;
    });
    if (known != traffic.end()) {
      known->weight += weight;
    } else {
      traffic.push_back({fragment, is_read ? copy->source : copy->target, is_read, weight});
    }
  }
}

/// Permutes a tile's rows so that those which a warp reads in one instruction are adjacent.
Digits rows_by_lane(Digits reader, int64_t row_stride) {
  std::vector<Digit*> order;
  for (Digit& digit : reader) order.push_back(&digit);
  std::ranges::stable_sort(order, {}, [](const Digit* digit) {
    return digit->axis == Axis::Lane ? digit->stride : std::numeric_limits<int64_t>::max();
  });
  for (Digit* digit : order) {
    *digit = {Axis::Offset, digit->extent, row_stride};
    row_stride *= digit->extent;
  }
  return reader;
}

std::vector<Layout> unswizzled_candidates(const Buffer& tile, const std::vector<Traffic>& traffic) {
  const std::vector<int64_t> shape = tile.shape();
  std::vector<int> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::vector<Layout> candidates{Layout::dense(shape, order)};
  if (shape.size() != 2) return candidates;
  candidates.push_back(Layout::dense(shape, {0, 1}));
  for (const Traffic& each : traffic) {
    const Layout& reader = *each.fragment->layout;
    for (int rows = 0; rows < 2 && each.is_read && reader.rank() == 2; ++rows) {
      if (reader.extent(rows) != shape[rows]) continue;
      std::vector<Digits> dimensions(2);
      dimensions[1 - rows] = {{Axis::Offset, shape[1 - rows], 1}};
      dimensions[rows] = rows_by_lane(reader.digits(rows), shape[1 - rows]);
      const Layout layout(std::move(dimensions));
      if (std::ranges::count(candidates, layout) == 0) candidates.push_back(layout);
    }
  }
  return candidates;
}

/// Those that suit the first reader, and need no more than `room` further bytes.
std::vector<Layout> padded_candidates(const Buffer& tile, const std::vector<Traffic>& traffic,
                                      int64_t room) {
  const auto reader = std::ranges::find(traffic, true, &Traffic::is_read);
  if (tile.rank() != 2 || reader == traffic.end() || reader->fragment->rank() != 2) return {};
  const Layout& read = *reader->fragment->layout;
  const int along = read.run(0, Axis::Register) > read.run(1, Axis::Register) ? 0 : 1;
  const int element = size_in_bytes(tile.dtype());
  std::vector<Layout> candidates = planar_layouts(tile.shape(), along, element);
  std::erase_if(candidates, [&](const Layout& layout) {
    return (layout.size(Axis::Offset) - tile.elements()) * element > room;
  });
  return candidates;
}

std::vector<Swizzle> swizzle_candidates(const Buffer& tile, const Target& target) {
  const int element = size_in_bytes(tile.dtype());
  const int64_t row_of_banks = 4 * target.banks / element;
  std::vector<Swizzle> candidates{{}};
  for (const int64_t unit : {16 / element, 8 / element}) {
    for (int64_t phases = 2; unit * phases <= row_of_banks; phases *= 2) {
      if (tile.elements() % (unit * phases) != 0) continue;
      for (int64_t period = row_of_banks; period <= 16 * row_of_banks; period *= 2) {
        candidates.push_back({unit, period, phases});
      }
    }
  }
  return candidates;
}

/// Where the first warp's lanes find one register, before any swizzle.
std::vector<int64_t> lane_offsets(const Layout& layout, const Traffic& traffic, int lanes) {
  const std::vector<int> dimensions = traffic.region.dimensions();
  std::vector<int64_t> offsets;
  for (int lane = 0; lane < lanes; ++lane) {
    const std::vector<int64_t> within = traffic.fragment->layout->index_at({{0, lane, 0, 0}});
    std::vector<int64_t> index;
    for (const Range& range : traffic.region.ranges)
      index.push_back(range.start.constant().value_or(0));
    for (size_t i = 0; i < dimensions.size(); ++i) index[dimensions[i]] += within[i];
    offsets.push_back(layout.place_of(index)[Axis::Offset]);
  }
  return offsets;
}

struct Score {
  int64_t passes = 0;
  int64_t conflicts = 0;  ///< In one access of each kind.
};

/// `plain_offsets` has the `lane_offsets` of each copy.
Score score_of(const Layout& swizzled, const Buffer& tile, const std::vector<Traffic>& traffic,
               const std::vector<std::vector<int64_t>>& plain_offsets, const Target& target) {
  const int element = size_in_bytes(tile.dtype());
  Score total;
  for (size_t i = 0; i < traffic.size(); ++i) {
    const Traffic& each = traffic[i];
    const Layout& fragment = *each.fragment->layout;
    const int64_t width =
        held_by_thread(shared_run(swizzled, tile.dtype(), each.region), fragment).width;
    const int bytes = static_cast<int>(width) * element;
    std::vector<int64_t> offsets = plain_offsets[i];
    for (int64_t& offset : offsets) offset = swizzled.swizzle().apply(offset) * element;
    const LaneGroups groups = target.lane_groups(bytes, each.is_read);
    const int passes = bank_passes(offsets, bytes, groups, target.banks);
    // One more for issuing it, so that of two equal costs the wider access wins.
    total.passes += (passes + 1) * fragment.size(Axis::Register) / width * each.weight;
    total.conflicts += passes - static_cast<int64_t>(groups.size());
  }
  return total;
}

void lay_out_by_cost(Buffer& tile, const std::vector<Traffic>& traffic, int64_t room,
                     Context& context) {
  const auto offsets_in = [&](const Layout& plain) {
    std::vector<std::vector<int64_t>> offsets;
    for (const Traffic& each : traffic)
      offsets.push_back(lane_offsets(plain, each, context.target.lanes));
    return offsets;
  };
  Score best;
  // A swizzle takes an address for each phase. Where no matrix instruction hides the work for
  // those, they stay in registers, so padding comes first.
  if (!context.target.matrix_overlaps && !traffic.empty()) {
    for (const Layout& padded : padded_candidates(tile, traffic, room)) {
      const Score score = score_of(padded, tile, traffic, offsets_in(padded), context.target);
      if (score.conflicts > 0) continue;
      tile.layout = padded;
      best = score;
      break;
    }
  }
  for (const Layout& plain : unswizzled_candidates(tile, traffic)) {
    const std::vector<std::vector<int64_t>> offsets = offsets_in(plain);
    for (const Swizzle& swizzle : swizzle_candidates(tile, context.target)) {
      const Layout layout = plain.with_swizzle(swizzle);
      const Score score = score_of(layout, tile, traffic, offsets, context.target);
      if (tile.layout && score.passes >= best.passes) continue;
      tile.layout = layout;
      best = score;
      if (score.conflicts == 0) break;  // No other swizzle can do better.
    }
  }
  context.note(tile.location, "`", tile.name, "` is ", *tile.layout, ": ", best.conflicts,
               " bank conflicts");
}

int64_t spare_bytes(const Kernel& kernel, const Context& context) {
  int64_t spare = context.shared_bytes();
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space == Space::Shared) spare -= round_up(tile.bytes(), 128);
  }
  return std::max<int64_t>(spare, 0);
}

/// The elements of which a panel along that dimension must be a divisor, if wgmma reads the tile.
int64_t span_for_wgmma(const Buffer& tile, int contiguous, const Kernel& kernel) {
  int64_t columns = 0;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body)) {
    if (!gemm->plan->asynchronous) continue;
    if (gemm->a.buffer == tile.name)
      columns = std::gcd(columns, contiguous == gemm->k_of_a() ? gemm->k() : 64);
    if (gemm->b.buffer == tile.name) {
      columns = std::gcd(
          columns, contiguous == gemm->k_of_b() ? gemm->k() : gemm->n() / gemm->plan->warps_n);
    }
  }
  return columns;
}

/// The panels for a tile that asynchronous gemms or matrix loads read, along the dimension that its
/// writer prefers. An accumulator's pairs can be stored either way, so it avoids the narrowest.
std::optional<Layout> panels_for(const Buffer& tile, const std::vector<Traffic>& traffic,
                                 const Kernel& kernel, const Target& target) {
  if (tile.rank() != 2) return std::nullopt;
  const int element = size_in_bytes(tile.dtype());
  const auto panel_bytes = [&](int along) {
    return widest_panel(span_for_wgmma(tile, along, kernel) * element);
  };
  int contiguous = 1;
  for (const Traffic& each : traffic) {
    const Layout& writer = *each.fragment->layout;
    if (each.is_read || writer.rank() != 2) continue;
    const bool down_columns = writer.digits(0).empty() ? false : writer.digits(0)[0].stride == 1;
    if (down_columns && writer.run(0, Axis::Register) >= writer.run(1, Axis::Register))
      contiguous = 0;
    const bool has_pairs = is_half(tile.dtype()) && writer.run(contiguous, Axis::Register) == 2;
    if (has_pairs && panel_bytes(contiguous) <= 32 &&
        panel_bytes(1 - contiguous) > panel_bytes(contiguous))
      contiguous = 1 - contiguous;
  }
  int64_t columns = span_for_wgmma(tile, contiguous, kernel);
  const auto loads_matrices = [&](const Traffic& each) {
    const int along = matrix_dimension(*each.fragment->layout, tile.dtype());
    return target.matrix_loads && each.is_read && (element == 2 ? along >= 0 : along == contiguous);
  };
  if (columns == 0 && tile.shape()[1 - contiguous] % 8 == 0 &&
      std::ranges::any_of(traffic, loads_matrices))
    columns = tile.shape()[contiguous];
  if (columns == 0 || widest_panel(columns * element) == 0) return std::nullopt;
  return panel_layout(tile.shape(), contiguous, widest_panel(columns * element), element);
}

}  // namespace

int bank_passes(const std::vector<int64_t>& offsets, int bytes, const LaneGroups& groups,
                int banks) {
  int passes = 0;
  std::vector<int64_t> words;
  std::vector<int> load(banks);
  for (const std::vector<int>& group : groups) {
    words.clear();
    for (const int lane : group) {
      for (int word = 0; word < ceil_div(bytes, 4); ++word)
        words.push_back(offsets[lane] / 4 + word);
    }
    std::ranges::sort(words);  // Lanes that want the same word share one read.
    words.erase(std::ranges::unique(words).begin(), words.end());
    std::ranges::fill(load, 0);
    for (const int64_t word : words) ++load[word % banks];
    passes += std::ranges::max(load);
  }
  return passes;
}

void lay_out_shared(Kernel& kernel, Context& context) {
  for (Buffer& tile : kernel.buffers) {
    if (tile.space != Space::Shared || tile.layout) continue;
    std::vector<Traffic> traffic;
    collect(kernel.body, kernel, tile, 1, traffic);
    tile.layout = panels_for(tile, traffic, kernel, context.target);
    if (tile.layout) {
      context.note(tile.location, "`", tile.name, "` is ", *tile.layout,
                   ": matrix instructions read it");
    } else {
      lay_out_by_cost(tile, traffic, spare_bytes(kernel, context), context);
    }
  }
}

}  // namespace tlt
