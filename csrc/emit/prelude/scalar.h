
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
  return square < 0.03F ? series : 1 - 2 / (exp_f32(2 * x) + 1);
}

// count / divisor, neither negative, given 0xffffffff / divisor. The estimate is at most 1 short.
DEVICE i32 quotient(i32 count, i32 divisor, u32 reciprocal) {
  const i32 estimate = static_cast<i32>(u64{static_cast<u32>(count)} * reciprocal >> 32);
  return estimate + (count - estimate * divisor >= divisor);
}
