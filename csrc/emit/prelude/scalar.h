
// Scalar helpers, written on top of the target's instructions.
#define INFINITY_F32 bit_cast<f32>(0x7f800000U)
#define NAN_F32 bit_cast<f32>(0x7fc00000U)

template <class T>
DEVICE T floor_div(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T>
DEVICE T floor_mod(T a, T b) {
  return a - floor_div(a, b) * b;
}
template <class T>
DEVICE T minimum(T a, T b) {
  return b < a ? b : a;
}
template <class T>
DEVICE T maximum(T a, T b) {
  return a < b ? b : a;
}
template <class T>
DEVICE T absolute(T a) {
  return a < 0 ? -a : a;
}
DEVICE f32 exp_f32(f32 x) { return exp2_f32(x * 1.44269504F); }
DEVICE f32 log_f32(f32 x) { return log2_f32(x) * 0.693147181F; }
DEVICE f32 rsqrt_f32(f32 x) { return 1 / sqrt_f32(x); }
DEVICE f32 tanh_f32(f32 x) {
  // Near zero the closed form cancels, so a series takes over.
  const f32 square = x * x;
  const f32 series = x + x * square * (-1.F / 3 + square * (2.F / 15 - square * (17.F / 315)));
  const f32 closed = 1 - 2 * reciprocal_f32(exp2_f32(x * 2.88539008F) + 1);  // Of e^2x.
  return square < 0.03F ? series : closed;
}

DEVICE f32 sigmoid_f32(f32 x) { return reciprocal_f32(1 + exp_f32(-x)); }
DEVICE f32 erf_f32(f32 x) {
  // Abramowitz and Stegun, 7.1.26, which errs by 1.5e-7. Near zero the series is better.
  const f32 square = x * x;
  const f32 t = reciprocal_f32(1 + 0.3275911F * absolute(x));
  const f32 tail = 1.421413741F + t * (-1.453152027F + t * 1.061405429F);
  const f32 size = 1 - t * (0.254829592F + t * (-0.284496736F + t * tail)) * exp_f32(-square);
  const f32 series = 1.128379167F * x * (1 + square * (-1.F / 3 + square * (0.1F - square / 42)));
  return square < 0.04F ? series : x < 0 ? -size : size;
}
DEVICE f32 ceil_f32(f32 x) { return -floor_f32(-x); }
DEVICE f32 trunc_f32(f32 x) { return x < 0 ? ceil_f32(x) : floor_f32(x); }
// Ties go to even, as they do in the addition.
DEVICE f32 round_f32(f32 x) {
  const f32 shift = x < 0 ? -0x1p23F : 0x1p23F;
  return absolute(x) < 0x1p23F ? x + shift - shift : x;
}
DEVICE f32 pow_f32(f32 x, f32 y) {
  const f32 size = exp2_f32(y * log2_f32(absolute(x)));
  const f32 of_negative = floor_f32(y) != y ? NAN_F32 : floor_f32(y / 2) * 2 == y ? size : -size;
  return y == 0 || x == 1 ? 1 : x < 0 ? of_negative : size;
}
// sin(x + quarters * pi / 2), for |x| up to 10^9.
DEVICE f32 turned_sine_f32(f32 x, i32 quarters) {
  const double turns = x * 0.63661977236758134 + 0x1.8p52;  // Its low bits are the nearest integer.
  const f32 r = static_cast<f32>(x - (turns - 0x1.8p52) * 1.5707963267948966);
  const f32 s = r * r;
  const f32 sine = r + r * s * (-1.F / 6 + s * (1.F / 120 + s * (-1.F / 5040 + s / 362880)));
  const f32 cosine = 1 + s * (-0.5F + s * (1.F / 24 + s * (-1.F / 720 + s / 40320)));
  const u32 quadrant = static_cast<u32>(bit_cast<u64>(turns)) + quarters;
  const f32 size = quadrant & 1 ? cosine : sine;
  return quadrant & 2 ? -size : size;
}
DEVICE f32 sin_f32(f32 x) { return turned_sine_f32(x, 0); }
DEVICE f32 cos_f32(f32 x) { return turned_sine_f32(x, 1); }

// E4M3, whose exponent has a bias of 7, or of 8 in the form with one zero. Narrowing rounds to
// nearest even, and saturates.
template <int Bias>
DEVICE f32 widen_e4m3_f32(u32 bits) {
  const u32 magnitude = bits & 0x7f;
  const f32 normal = bit_cast<f32>((magnitude << 20) + ((127 - Bias) << 23));
  const f32 size = magnitude < 8 ? static_cast<i32>(magnitude) * (0.25F / (1 << Bias)) : normal;
  return bits & 0x80 ? -size : size;
}
template <int Bias>
DEVICE u32 to_e4m3_magnitude(f32 size) {
  const u32 bits = bit_cast<u32>(size);
  const u32 normal = (bits - ((127 - Bias) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const u32 subnormal = bit_cast<u32>(size * (4 << Bias) + 0x1p23F) & 0xf;
  return size < 2.F / (1 << Bias) ? subnormal : normal;
}
DEVICE f32 to_f32(f8z x) { return x.bits == 0x80 ? NAN_F32 : widen_e4m3_f32<8>(x.bits); }
#ifndef CONVERTS_F8  // Otherwise the target has instructions.
DEVICE f32 to_f32(f8 x) { return (x.bits & 0x7f) == 0x7f ? NAN_F32 : widen_e4m3_f32<7>(x.bits); }
DEVICE f8 to_f8(f32 x) {
  const u32 magnitude = x != x ? 0x7f : to_e4m3_magnitude<7>(minimum(absolute(x), 448.F));
  return {static_cast<u8>(bit_cast<u32>(x) >> 31 << 7 | magnitude)};
}
#endif
DEVICE f8z to_f8z(f32 x) {
  const u32 magnitude = to_e4m3_magnitude<8>(minimum(absolute(x), 240.F));
  return {static_cast<u8>(x != x ? 0x80 : x < 0 && magnitude != 0 ? magnitude | 0x80 : magnitude)};
}

// count / divisor, neither negative, given 0xffffffff / divisor. The estimate is at most 1 short.
DEVICE i32 quotient(i32 count, i32 divisor, u32 reciprocal) {
  const i32 estimate = static_cast<i32>(u64{static_cast<u32>(count)} * reciprocal >> 32);
  return estimate + (count - estimate * divisor >= divisor);
}
// The same for any count, rounding down. `sign` is -1 if that is negative, and otherwise 0.
DEVICE i32 signed_quotient(i32 count, i32 sign, i32 divisor, u32 reciprocal) {
  return quotient(count ^ sign, divisor, reciprocal) ^ sign;
}
DEVICE i32 signed_remainder(i32 count, i32 sign, i32 divisor, u32 reciprocal) {
  const u32 whole = static_cast<u32>(signed_quotient(count, sign, divisor, reciprocal)) * divisor;
  return static_cast<i32>(count - whole);
}
