
// AMD's helpers, written on top of its instructions, so that the simulator runs them too.

// The same instructions. The compiler passes them a and b in that order, where it usually swaps
// them.
#define mfma_16x16x16_direct mfma_16x16x16
#define mfma_32x32x8_direct mfma_32x32x8

// The nearest bfloat16, with ties away from zero: add half of its last place, then truncate.
// Unlike an integer addition, this one keeps a NaN with no guard. Subnormals are truncated.
DEVICE bf16 to_bf16_operand(f32 x) {
  const f32 sign_and_power = bit_cast<f32>(bit_cast<u32>(x) & 0xff800000U);
  return {static_cast<u16>(bit_cast<u32>(x + sign_and_power * 0x1p-8F) >> 16)};
}

DEVICE bool both_hold(bool first, bool second) { return first & second; }
