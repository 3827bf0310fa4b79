#include "simulator/elements.h"

#include <atomic>
#include <cmath>
#include <cstring>

namespace tlt::simulator {
namespace {

/// value / 2^bits, to the nearest; ties go to even.
uint32_t shift_to_nearest(uint32_t value, uint32_t bits) {
  return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

uint16_t narrow_to_float16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 16 & 0x8000;
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t exponent = magnitude >> 23;
  if (exponent >= 127 + 16) return sign | 0x7c00;
  if (exponent >= 127 - 14) return sign | shift_to_nearest(magnitude - ((127 - 15) << 23), 13);
  if (exponent < 127 - 25) return sign;
  return sign | shift_to_nearest((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
}

float widen_byte(Element element, uint8_t bits) {
  if (element == Element::Int8) return static_cast<int8_t>(bits);
  const bool one_zero = element == Element::Float8Z;
  if (one_zero ? bits == 0x80 : (bits & 0x7f) == 0x7f) return NAN;
  const int exponent = bits >> 3 & 15;
  const int significand = exponent == 0 ? 2 * (bits & 7) : 8 + (bits & 7);
  const float size = static_cast<float>(significand << exponent) * (one_zero ? 0x1p-11F : 0x1p-10F);
  return bits >= 0x80 ? -size : size;
}

template <class Bits, class Add>
void update(void* total, void* addend, Add add) {
  const std::atomic_ref place(*static_cast<Bits*>(total));
  Bits other;
  std::memcpy(&other, addend, sizeof(other));
  Bits seen = place;
  while (!place.compare_exchange_weak(seen, add(seen, other))) {
  }
  std::memcpy(addend, &seen, sizeof(seen));
}

}  // namespace

void widen(Element element, const void* from, float* to, int count) {
  const auto* halves = static_cast<const uint16_t*>(from);
  if (bytes_of(element) == 1) {
    for (int i = 0; i < count; ++i)
      to[i] = widen_byte(element, static_cast<const uint8_t*>(from)[i]);
  } else if (element == Element::Float16) {
    for (int i = 0; i < count; ++i) to[i] = widen_float16(halves[i]);
  } else if (element == Element::BFloat16) {
    for (int i = 0; i < count; ++i) to[i] = widen_bfloat16(halves[i]);
  } else {
    std::memcpy(to, from, count * sizeof(float));
  }
}

uint16_t narrow(Element element, float value) {
  if (std::isnan(value)) return 0x7fff;
  if (element == Element::Float16) return narrow_to_float16(value);
  return shift_to_nearest(std::bit_cast<uint32_t>(value), 16);
}

void add_atomically(Element element, void* total, void* addend) {
  if (element == Element::Int32) {
    update<uint32_t>(total, addend, [](uint32_t a, uint32_t b) { return a + b; });
  } else if (element == Element::Int64) {
    update<uint64_t>(total, addend, [](uint64_t a, uint64_t b) { return a + b; });
  } else if (element == Element::Float32) {
    update<uint32_t>(total, addend, [](uint32_t a, uint32_t b) {
      return std::bit_cast<uint32_t>(std::bit_cast<float>(a) + std::bit_cast<float>(b));
    });
  } else {
    const auto value_of = element == Element::Float16 ? widen_float16 : widen_bfloat16;
    update<uint16_t>(total, addend, [&](uint16_t a, uint16_t b) {
      return narrow(element, value_of(a) + value_of(b));
    });
  }
}

}  // namespace tlt::simulator
