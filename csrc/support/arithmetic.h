// Integer arithmetic with Python's rounding.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <numeric>

namespace tlt {

constexpr int64_t floor_div(int64_t a, int64_t b) {
  return a / b - static_cast<int64_t>(a % b != 0 && (a < 0) != (b < 0));
}
constexpr int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return floor_div(a + b - 1, b); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr int64_t product(const auto& factors) {
  return std::reduce(factors.begin(), factors.end(), int64_t{1}, std::multiplies());
}
constexpr bool is_power_of_two(int64_t a) { return a > 0 && (a & (a - 1)) == 0; }

/// The smallest power of two that is at least `a`.
constexpr int64_t next_power_of_two(int64_t a) { return a <= 1 ? 1 : std::bit_ceil<uint64_t>(a); }

}  // namespace tlt
