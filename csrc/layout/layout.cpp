#include "layout/layout.h"

#include <algorithm>
#include <utility>

#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

Digits merged(const Digits& digits) {
  Digits result;
  for (const Digit& digit : digits) {
    if (digit.extent == 1) continue;
    if (!result.empty() && result.back().axis == digit.axis &&
        result.back().extent * result.back().stride == digit.stride) {
      result.back().extent *= digit.extent;
    } else {
      result.push_back(digit);
    }
  }
  return result;
}

/// The digits below `weight` and those from it on.
std::pair<Digits, Digits> split_digits(const Digits& digits, int64_t weight) {
  Digits low;
  Digits high;
  for (const Digit& digit : digits) {
    const int64_t below = std::min(weight, digit.extent);
    invariant(digit.extent % below == 0 && weight % below == 0, "a layout cannot be split there");
    low.push_back({digit.axis, below, digit.stride});
    high.push_back({digit.axis, digit.extent / below, digit.stride * below});
    weight /= below;
  }
  invariant(weight == 1, "a layout is split beyond its extent");
  return {low, high};
}

/// Closes the gaps that dropped digits leave among the registers, and keeps the registers' order.
Layout renumber_registers(std::vector<Digits> dimensions, Swizzle swizzle) {
  std::vector<Digit*> registers;
  for (Digits& digits : dimensions) {
    for (Digit& digit : digits) {
      if (digit.axis == Axis::Register) registers.push_back(&digit);
    }
  }
  std::ranges::sort(registers, {}, &Digit::stride);
  int64_t stride = 1;
  for (Digit* digit : registers) {
    digit->stride = stride;
    stride *= digit->extent;
  }
  return Layout(std::move(dimensions), swizzle);
}

/// The digits with every run of registers as one, whatever their numbers.
Digits thread_digits(Digits digits) {
  int64_t weight = 1;
  for (Digit& digit : digits) {
    if (digit.axis == Axis::Register) digit.stride = weight;
    weight *= digit.extent;
  }
  return merged(digits);
}

}  // namespace

Layout::Layout(std::vector<Digits> dimensions, Swizzle swizzle)
    : dimensions_(std::move(dimensions)), swizzle_(swizzle.phases > 1 ? swizzle : Swizzle{}) {
  for (Digits& digits : dimensions_) digits = merged(digits);
}

Layout Layout::dense(const std::vector<int64_t>& shape, const std::vector<int>& order) {
  std::vector<Digits> dimensions(shape.size());
  int64_t stride = 1;
  for (const int dimension : order) {
    dimensions.at(dimension) = {{Axis::Offset, shape[dimension], stride}};
    stride *= shape[dimension];
  }
  return Layout(std::move(dimensions));
}

int64_t Layout::extent(int dimension) const {
  int64_t product = 1;
  for (const Digit& digit : digits(dimension)) product *= digit.extent;
  return product;
}

int64_t Layout::size(Axis axis) const {
  int64_t last = 0;
  for (const Digits& digits : dimensions_) {
    for (const Digit& digit : digits) {
      if (digit.axis == axis) last += (digit.extent - 1) * digit.stride;
    }
  }
  return last + 1;
}

Place Layout::place_of(const std::vector<int64_t>& index) const {
  Place place;
  for (int dimension = 0; dimension < rank(); ++dimension) {
    int64_t rest = index.at(dimension);
    for (const Digit& digit : digits(dimension)) {
      place[digit.axis] += rest % digit.extent * digit.stride;
      rest /= digit.extent;
    }
  }
  place[Axis::Offset] = swizzle_.apply(place[Axis::Offset]);
  return place;
}

std::vector<int64_t> Layout::index_at(const Place& place) const {
  Place plain = place;
  plain[Axis::Offset] = swizzle_.apply(place[Axis::Offset]);  // A swizzle is its own inverse.
  std::vector<int64_t> index(rank());
  for (int dimension = 0; dimension < rank(); ++dimension) {
    int64_t weight = 1;
    for (const Digit& digit : digits(dimension)) {
      index[dimension] += plain[digit.axis] / digit.stride % digit.extent * weight;
      weight *= digit.extent;
    }
  }
  return index;
}

Layout Layout::select(const std::vector<int>& dimensions) const {
  std::vector<Digits> selected;
  for (const int dimension : dimensions) {
    selected.push_back(dimension < 0 ? Digits{} : digits(dimension));
  }
  return renumber_registers(std::move(selected), swizzle_);
}

Layout Layout::truncate(int dimension, int64_t extent) const {
  std::vector<Digits> dimensions = dimensions_;
  dimensions.at(dimension) = split_digits(digits(dimension), extent).first;
  return renumber_registers(std::move(dimensions), swizzle_);
}

Layout Layout::with_vector(int dimension, int64_t width) const {
  std::vector<Digits> dimensions = dimensions_;
  const Digits rest = split_digits(digits(dimension), width).second;
  dimensions.at(dimension) = {{Axis::Register, width, 0}};  // Stride 0 sorts first.
  dimensions[dimension].insert(dimensions[dimension].end(), rest.begin(), rest.end());
  return renumber_registers(std::move(dimensions), swizzle_);
}

bool Layout::same_threads(const Layout& other) const {
  return std::ranges::equal(dimensions_, other.dimensions_, {}, thread_digits, thread_digits);
}

int64_t Layout::run(int dimension, Axis axis) const {
  int64_t length = 1;
  for (const Digit& digit : digits(dimension)) {
    if (digit.axis != axis) break;
    length *= digit.extent;
    if (!is_power_of_two(length)) break;
  }
  return length;
}

int64_t Layout::contiguous_run(int dimension, Axis axis) const {
  const Digits& all = digits(dimension);
  return !all.empty() && all[0].axis == axis && all[0].stride == 1 ? all[0].extent : 1;
}

Digits insert_digit(const Digits& digits, int64_t weight, Digit digit) {
  auto [result, high] = split_digits(digits, weight);
  result.push_back(digit);
  result.insert(result.end(), high.begin(), high.end());
  return merged(result);
}

Digits digits_on(Axis axis, const Layout& layout) {
  Digits used;
  for (int dimension = 0; dimension < layout.rank(); ++dimension) {
    std::ranges::copy_if(layout.digits(dimension), std::back_inserter(used),
                         [&](const Digit& digit) { return digit.axis == axis; });
  }
  std::ranges::sort(used, {}, &Digit::stride);
  return used;
}

Digits replica_digits(const Layout& layout, Axis axis, int64_t size) {
  Digits used = digits_on(axis, layout);
  used.push_back({axis, 1, size});
  Digits gaps;
  int64_t covered = 1;
  for (const Digit& digit : used) {
    // The top gap rounds up: 3 warps can share a tile that needs 2.
    gaps.push_back({axis, ceil_div(digit.stride, covered), covered});
    covered = digit.stride * digit.extent;
  }
  return merged(gaps);
}

std::string to_text(Axis axis) {
  static constexpr std::array kNames{"reg", "lane", "warp", "offset"};
  return kNames.at(static_cast<size_t>(axis));
}

std::string to_text(const Layout& layout) {
  std::string text = "{";
  for (int dimension = 0; dimension < layout.rank(); ++dimension) {
    if (dimension > 0) text += "; ";
    text += join(layout.digits(dimension), " ", [](const Digit& digit) {
      return cat("(", digit.axis, " ", digit.extent, " @", digit.stride, ")");
    });
  }
  const Swizzle& swizzle = layout.swizzle();
  if (swizzle.phases > 1) {
    text += cat(" swizzle ", swizzle.unit, " ", swizzle.period, " ", swizzle.phases);
  }
  return text + "}";
}

}  // namespace tlt
