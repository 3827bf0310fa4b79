#include "layout/standard.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "support/arithmetic.h"

namespace tlt {
namespace {

/// Deals a tile's extents out to the axes, least significant digit first.
struct Dealer {
  std::vector<int64_t> rest;
  std::vector<Digits> dimensions{rest.size()};
  Place used{{1, 1, 1, 1}};

  void take(int dimension, Axis axis, int64_t extent) {
    dimensions[dimension].push_back({axis, extent, used[axis]});
    used[axis] *= extent;
    rest[dimension] = ceil_div(rest[dimension], extent);
  }
};

}  // namespace

Layout coalesced_layout(const std::vector<int64_t>& shape, int64_t lanes, int64_t warps, Run along,
                        Run across) {
  if (shape.empty()) return {};
  std::vector<int> order{along.dimension};
  int64_t elements = 1;
  for (int i = static_cast<int>(shape.size()) - 1; i >= 0; --i) {
    if (i != along.dimension) order.push_back(i);
    elements *= shape[i];
  }
  const int64_t share = next_power_of_two(ceil_div(elements, lanes * warps));
  const bool boxes = across.dimension >= 0;
  const int64_t height =
      boxes ? std::gcd(std::gcd(across.width, share), shape[across.dimension]) : 1;

  Dealer dealer{shape};
  dealer.take(along.dimension, Axis::Register,
              std::gcd(std::gcd(along.width, share / height), shape[along.dimension]));
  if (boxes) {
    // A quarter of the lanes' boxes then make one row of shared memory's banks.
    dealer.take(across.dimension, Axis::Register, height);
    dealer.take(across.dimension, Axis::Lane, std::gcd(dealer.rest[across.dimension], lanes / 4));
  }
  for (const int dimension : order) {
    const int64_t free = lanes / dealer.used[Axis::Lane];
    const int64_t rest = dealer.rest[dimension];
    const int64_t exact = std::gcd(rest, free);
    const bool pad = dimension == order.back() || (exact < 4 && rest > 16);
    dealer.take(dimension, Axis::Lane, pad ? std::min(free, next_power_of_two(rest)) : exact);
  }
  for (const int dimension : order) {
    dealer.take(dimension, Axis::Warp,
                std::gcd(dealer.rest[dimension], warps / dealer.used[Axis::Warp]));
  }
  const int longest = static_cast<int>(std::ranges::max_element(dealer.rest) - dealer.rest.begin());
  dealer.take(longest, Axis::Warp, std::min(dealer.rest[longest], warps / dealer.used[Axis::Warp]));
  for (const int dimension : order) dealer.take(dimension, Axis::Register, dealer.rest[dimension]);
  return Layout(std::move(dealer.dimensions));
}

Layout panel_layout(const std::vector<int64_t>& shape, int contiguous, int64_t panel_bytes,
                    int element_bytes) {
  Dealer dealer{shape};
  dealer.take(contiguous, Axis::Offset, panel_bytes / element_bytes);
  dealer.take(1 - contiguous, Axis::Offset, shape[1 - contiguous]);
  dealer.take(contiguous, Axis::Offset, dealer.rest[contiguous]);
  return Layout(
      std::move(dealer.dimensions),
      {.unit = 16 / element_bytes, .period = 128 / element_bytes, .phases = panel_bytes / 16});
}

std::vector<Layout> planar_layouts(const std::vector<int64_t>& shape, int along,
                                   int element_bytes) {
  const int64_t run = 16 / element_bytes;
  const int64_t rows = shape[1 - along];
  if (shape[along] % run != 0 || rows % 16 != 0) return {};
  std::vector<Layout> layouts;
  for (const int64_t eight_rows : {8, 9, 10}) {  // In runs, as is the gap after each plane.
    for (const int64_t gap : {0, 1, 2, 4}) {
      std::array<int64_t, 4> strides{1, 2, 4, eight_rows};
      do {
        std::vector<Digits> dimensions(2);
        dimensions[along] = {
            {Axis::Offset, run, 1},
            {Axis::Offset, shape[along] / run, (rows / 8 * eight_rows + gap) * run}};
        for (const int64_t stride : strides)
          dimensions[1 - along].push_back({Axis::Offset, 2, stride * run});
        dimensions[1 - along].push_back({Axis::Offset, rows / 16, 2 * eight_rows * run});
        layouts.emplace_back(std::move(dimensions));
      } while (std::ranges::next_permutation(strides).found);
    }
  }
  return layouts;
}

int64_t widest_panel(int64_t bytes) { return bytes % 32 == 0 ? std::gcd<int64_t>(bytes, 128) : 0; }

bool lies_in_panels(const Layout& layout, const std::vector<int64_t>& shape, int element_bytes) {
  if (shape.size() != 2) return false;
  const auto [contiguous, width] = panel_of(layout);
  const int64_t bytes = width * element_bytes;
  return widest_panel(bytes) == bytes &&
         layout == panel_layout(shape, contiguous, bytes, element_bytes);
}

Run panel_of(const Layout& layout) {
  const int contiguous = layout.contiguous_run(1, Axis::Offset) > 1 ? 1 : 0;
  return {contiguous, layout.contiguous_run(contiguous, Axis::Offset)};
}

}  // namespace tlt
