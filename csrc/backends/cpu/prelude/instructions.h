
// The CPU's scalar instructions. None branches, so that loops over them vectorise.
#define DEVICE static __attribute__((always_inline, unused)) inline
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define VECTORIZE NO_UNROLL  // A short loop that is unrolled first may never be vectorised.

extern "C" int dprintf(int file, const char* format, ...);
#define PRINT(...) dprintf(1, __VA_ARGS__)
// Ends the task. The launcher throws what it finds in `_failure`, which has 512 bytes.
#define ABORT(cause, ...) return static_cast<void>(__builtin_snprintf(_failure, 512, __VA_ARGS__))

template <class To, class From>
DEVICE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// ---- Conversions round to nearest even. ----

DEVICE f32 to_f32(bf16 x) { return bit_cast<f32>(u32{x.bits} << 16); }
DEVICE f32 to_f32(f16 x) {
  const u32 sign = u32{x.bits} >> 15 << 31;
  const i32 magnitude = (x.bits & 0x7fff) << 13;
  const i32 rebiased = magnitude + (magnitude >= 31 << 23 ? 224 << 23 : 112 << 23);
  // A subnormal is read with a leading one, which is then taken away.
  const f32 subnormal = bit_cast<f32>(magnitude + (113 << 23)) - 0x1p-14F;
  return bit_cast<f32>(sign | (magnitude < 1 << 23 ? bit_cast<i32>(subnormal) : rebiased));
}

DEVICE bf16 to_bf16(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return {static_cast<u16>((x != x ? 0x7fc00000U : bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
DEVICE f16 to_f16(f32 x) {
  const i32 sign = bit_cast<u32>(x) >> 31 << 15;
  const i32 magnitude = bit_cast<i32>(x) & 0x7fffffff;
  const i32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats just above 0.5 are as far apart as subnormal f16s, so the addition does the rounding.
  const i32 subnormal = bit_cast<i32>(bit_cast<f32>(magnitude) + 0.5F) - (126 << 23);
  const i32 finite = magnitude < 113 << 23 ? subnormal : normal;
  const i32 saturated = finite < 0x7c00 ? finite : 0x7c00;
  return {static_cast<u16>(sign | saturated | (magnitude > 255 << 23 ? 0x200 : 0))};
}

// ---- Arithmetic. Minimum and maximum ignore a NaN. ----

DEVICE f32 minimum(f32 a, f32 b) { return (b < a) | (a != a) ? b : a; }
DEVICE f32 maximum(f32 a, f32 b) { return (b > a) | (a != a) ? b : a; }
// One instruction each, for a reduction: `so_far` is never a NaN.
DEVICE f32 reduce_min(f32 so_far, f32 x) { return x < so_far ? x : so_far; }
DEVICE f32 reduce_max(f32 so_far, f32 x) { return x > so_far ? x : so_far; }
DEVICE f32 absolute(f32 a) { return __builtin_fabsf(a); }
DEVICE f32 reciprocal_f32(f32 x) { return 1 / x; }
DEVICE f32 sqrt_f32(f32 x) { return __builtin_sqrtf(x); }
DEVICE f32 floor_f32(f32 x) { return __builtin_floorf(x); }

// Variables, so that each clamp is one instruction. With constants GCC computes a result for each
// side of each clamp, and blends them.
__attribute__((visibility("hidden"))) f32 lowest_exponent_f32 = -126;
__attribute__((visibility("hidden"))) f32 highest_exponent_f32 = 129;

// Within 3 units in the last place. A result below 2^-125.5 is zero, never a slow subnormal.
DEVICE f32 exp2_f32(f32 x) {
  const f32 lowest = lowest_exponent_f32;
  const f32 highest = highest_exponent_f32;
  x = lowest > x ? lowest : x;
  x = highest < x ? highest : x;
  // The sum's low bits hold n + 126, for the integer n nearest to x: the exponent of 2^(n - 1).
  // At the ends of the range that makes a zero and an infinity.
  constexpr f32 kShift = 0x1.8p23F + 126;
  const f32 shifted = x + kShift;
  const f32 r = x - (shifted - kShift);
  const f32 tail = 0.111014675F + r * (0.0193430256F + r * 0.00265294544F);
  const f32 twice_power = 2 + r * (1.38629396F + r * (0.480444842F + r * tail));
  return twice_power * bit_cast<f32>(bit_cast<u32>(shifted) << 23);
}

DEVICE f32 log2_f32(f32 x) {
  const bool is_subnormal = x < 0x1p-126F;
  const u32 bits = bit_cast<u32>(is_subnormal ? x * 0x1p23F : x);
  // x = m 2^exponent with m between sqrt(1/2) and sqrt(2), and log(m) = 2 atanh(t).
  const i32 exponent = static_cast<i32>(bits - 0x3f3504f3) >> 23;
  const f32 m = bit_cast<f32>(bits - (static_cast<u32>(exponent) << 23));
  const f32 t = (m - 1) / (m + 1);
  const f32 s = t * t;
  const f32 series = 1 + s * (1.F / 3 + s * (1.F / 5 + s * (1.F / 7 + s * (1.F / 9))));
  const f32 result = (exponent - (is_subnormal ? 23 : 0)) + 2.88539008F * t * series;
  const f32 special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < __builtin_inff()) ? result : special;
}

// ---- Memory ----

// These return what they found.
DEVICE i32 atomic_add_global(i32* to, i32 value) {
  return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}
DEVICE f32 sum_f32(f32 a, f32 b) { return a + b; }
DEVICE f16 sum_f32(f16 a, f16 b) { return to_f16(to_f32(a) + to_f32(b)); }
DEVICE bf16 sum_f32(bf16 a, bf16 b) { return to_bf16(to_f32(a) + to_f32(b)); }
template <class T>
DEVICE T atomic_add_global(T* to, T value) {
  T seen;
  T sum;
  __atomic_load(to, &seen, __ATOMIC_RELAXED);
  do {
    sum = sum_f32(seen, value);
  } while (!__atomic_compare_exchange(to, &seen, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return seen;
}
