
// AMD's helpers, written on top of its instructions, so that the simulator runs them too.

// The same instructions. The compiler passes them a and b in that order, where it usually swaps
// them.
#define mfma_16x16x16_direct mfma_16x16x16
#define mfma_32x32x8_direct mfma_32x32x8
#define wmma_16x16x16_direct wmma_16x16x16

// A lane has four rows of a and two columns of b, each with four values of k.
DEVICE void wmma_16x16x4_by_lanes(f32* d, const f32* a, const f32* b) {
  UNROLL
  for (i32 k = 0; k < 4; ++k) {
    UNROLL
    for (i32 i = 0; i < 8; ++i) d[i] += a[i / 2 * 4 + k] * b[i % 2 * 4 + k];
  }
  schedule_whole_result<8>(d);  // Or LLVM would load every operand first.
  schedule_barrier();
}

// Gives both halves of a wave of 32 the lower one's N elements, and then the upper one's.
template <int N, class T>
DEVICE void join_halves(T* to, T* from) {
  constexpr i32 words = N * sizeof(T) / 4;
  schedule_whole_result<words>(from);  // Or older LLVMs would trade before the loop, and hold both.
  u32 own[words];
  u32 both[2 * words];
  __builtin_memcpy(own, from, sizeof(own));
  u32 other[words];
  UNROLL
  for (i32 i = 0; i < words; ++i) other[i] = shuffle_xor(own[i], 16);
  // A new comparison each time lands in VCC, and only selects on VCC can issue in pairs.
  const bool is_lower = lane_index() < schedule_fresh<16>();
  UNROLL
  for (i32 i = 0; i < words; ++i) {
    both[i] = is_lower ? own[i] : other[i];
    both[words + i] = is_lower ? other[i] : own[i];
  }
  __builtin_memcpy(to, both, sizeof(both));
}

// The nearest bfloat16, with ties away from zero: add half of its last place, then truncate.
// Unlike an integer addition, this one keeps a NaN with no guard. Subnormals are truncated.
DEVICE bf16 to_bf16_operand(f32 x) {
  const f32 sign_and_power = bit_cast<f32>(bit_cast<u32>(x) & 0xff800000U);
  return {static_cast<u16>(bit_cast<u32>(x + sign_and_power * 0x1p-8F) >> 16)};
}

// Reads one number of a window for the whole wave, as `load_buffer` does. It stays in a vector
// register, so that nothing waits for it before `first_lane`.
DEVICE i32 read_for_all(const i32* base, u32 bytes, i32 offset) {
  i32 value;
  load_buffer<1>(&value, base, bytes, schedule_vector_copy(offset));
  return value;
}

DEVICE bool both_hold(bool first, bool second) { return first & second; }
DEVICE bool either_holds(bool first, bool second) { return first | second; }
