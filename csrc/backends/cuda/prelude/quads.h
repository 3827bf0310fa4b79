
// Four neighbouring lanes each have four pairs of 16-bit values. Pair k of lane q and pair q of
// lane k change places.
template <class T>
DEVICE void transpose_quad(T* values, i32 lane) {
  struct Pair {
    T first, second;
  };
  u32 pairs[4];
  UNROLL
  for (int k = 0; k < 4; ++k) pairs[k] = bit_cast<u32>(Pair{values[2 * k], values[2 * k + 1]});
  UNROLL
  for (int bit = 1; bit < 4; bit *= 2) {
    UNROLL
    for (int k = 0; k < 4; ++k) {
      if ((k & bit) != 0) continue;
      const bool is_high = (lane & bit) != 0;
      const u32 got = shuffle_xor(is_high ? pairs[k] : pairs[k | bit], bit);
      pairs[k] = is_high ? got : pairs[k];
      pairs[k | bit] = is_high ? pairs[k | bit] : got;
    }
  }
  UNROLL
  for (int k = 0; k < 4; ++k) {
    values[2 * k] = bit_cast<Pair>(pairs[k]).first;
    values[2 * k + 1] = bit_cast<Pair>(pairs[k]).second;
  }
}
