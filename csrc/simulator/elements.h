// Conversions and sums of the element types, as both GPUs do them.
#pragma once

#include <bit>
#include <cstdint>

#include "simulator/prelude/services.h"

namespace tlt::simulator {

constexpr uint32_t bytes_of(Element element) {
  if (element == Element::Int64) return 8;
  return element <= Element::Float8Z ? 1 : element <= Element::BFloat16 ? 2 : 4;
}

inline float widen_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

/// Free of branches, so that loops over it vectorise.
inline float widen_float16(uint16_t bits) {
  const int32_t magnitude = bits & 0x7fff;
  const int32_t is_subnormal = -static_cast<int32_t>(magnitude < 0x0400);
  const int32_t is_special = -static_cast<int32_t>(magnitude >= 0x7c00);
  const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const int32_t normal = ((magnitude << 13) + ((127 - 15) << 23)) | (is_special & 0x7f800000);
  return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              (bits & 0x8000) << 16);
}

/// Widens `count` elements of any type but Int32.
void widen(Element element, const void* from, float* to, int count);

/// The nearest value of a 16-bit type; ties go to even.
uint16_t narrow(Element element, float value);

/// *total += *addend, atomically: other host threads may be simulating into the same tensor.
/// Then *addend is what *total was.
void add_atomically(Element element, void* total, void* addend);

}  // namespace tlt::simulator
